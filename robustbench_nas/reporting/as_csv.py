"""Tables and the leaderboard as CSV: one header, and lines that each stand alone."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence

from robustbench_nas.core.results import Caveat
from robustbench_nas.reporting.contests import Setting
from robustbench_nas.reporting.figures import Figure
from robustbench_nas.reporting.published import Published, PublishedRow
from robustbench_nas.reporting.sheet import one_line
from robustbench_nas.reporting.summary import RunInfo, RunResults
from robustbench_nas.reporting.table_sheet import column_title
from robustbench_nas.reporting.tables import Group, MeasuredRow, TableResult

Value = str | float | None
Line = dict[str, Value]

_ROW = ["network", "defense"]
_SETTING = ["dataset", "norm", "eps", "images"]
_COST = ["search_hardware", "search_method", "published_search_cost"]
_RUN = ["reduced", "command", "hardware"]


def table_csv(table: TableResult, run: RunInfo) -> str:
    header = ["origin", *_SETTING, *_ROW, "transfer_source"]
    header += ["sweep", "sweep_value"] * bool(table.sweep_name) + _figure_header("Clean")
    if table.layout == "cross":
        header += _figure_header("Worst case")
    else:
        header += (name for column in table.columns for name in _figure_header(_attack(column, table)))
    if table.layout == "time":
        timed = ["Epoch", *(f"{_attack(column, table)} time" for column in table.columns)]
        header += (name for title in timed for name in _figure_header(title, "s"))
    if table.show_minimum:
        header += _figure_header("Min")
    if table.show_cost and table.layout == "attacks":
        header += [*_figure_header("Params", "M"), *_figure_header("Search time", "s"), *_COST]
    lines = [_measured(row, group, table) | _about(run) for group in table.measured for row in group.rows]
    if published := table.published:
        lines += (_published(row, published, table) for row in published.rows)
    return csv_text([*header, "warnings", "source", *_RUN], lines)


def leaderboard_csv(report: RunResults) -> str:
    header = [*_SETTING, "rank", "tied_with_above", *_ROW, *_figure_header("Clean")]
    header += [*_figure_header("Worst case"), "95% low (%)", "95% high (%)", "attacks", "warnings", *_RUN]
    return csv_text(header, _leaderboard_lines(report))


def _leaderboard_lines(report: RunResults) -> Iterator[Line]:
    for ranking in report.leaderboard:
        for entry in ranking.rows:
            ends = zip(("95% low (%)", "95% high (%)"), entry.interval or (), strict=False)
            yield {
                **_setting(ranking.setting),
                **entry.model_dump(include={"rank", "tied_with_above", *_ROW}),
                **_figure("Clean", entry.clean),
                **_figure("Worst case", entry.worst_case),
                **{name: round(100 * end, 6) for name, end in ends},
                "attacks": "; ".join(entry.attacks),
                "warnings": _warnings(entry.warnings),
                **_about(report.run),
            }


def _attack(column: str, table: TableResult) -> str:
    """A user's column can't take the place of one of ours."""
    title = column_title(column, table)
    return (
        f"{title} (attack)"
        if title in ("Clean", "Worst case", "Params", "Search time", "Min", "Epoch")
        else title
    )


def _measured(row: MeasuredRow, group: Group, table: TableResult) -> Line:
    line: Line = {
        "origin": "measured",
        **_setting(group.setting),
        **row.model_dump(include={*_ROW, "transfer_source", "search_method"}),
        **_figure("Clean", row.clean),
        **_figure("Worst case", row.worst_case),
        **_figure("Params", row.parameters, "M", 1e-6),
        "warnings": _warnings(row.warnings + row.worst_case.warnings),
    }
    for column, figure in row.attacks.items():
        line |= _figure(_attack(column, table), figure)
    if row.sweep:
        line |= {"sweep": row.sweep.name, "sweep_value": row.sweep.value}
    if row.minimum:
        line |= _figure("Min", row.minimum)
    if row.timing:
        timed = {f"{_attack(column, table)} time": figure for column, figure in row.timing.attacks.items()}
        for title, seconds in (timed | {"Epoch": row.timing.epoch}).items():
            line |= _figure(title, seconds, "s", 1) if seconds else {}
    if row.search_cost:
        line |= _figure("Search time", row.search_cost.seconds, "s", 1)
        line["search_hardware"] = "; ".join(row.search_cost.hardware)
    return line


def _published(row: PublishedRow, published: Published, table: TableResult) -> Line:
    unit = "time (s)" if table.layout == "time" else "(%)"
    return {
        "origin": "published",
        **row.model_dump(include={"dataset", *_ROW, "transfer_source", "search_method"}),
        **(row.threat.model_dump() if row.threat else {}),
        "Clean (%)": row.clean,
        **{f"{_attack(column, table)} {unit}": value for column, value in row.attacks.items()},
        "Min (%)": None if table.layout == "time" else row.minimum,
        "Epoch (s)": row.epoch_seconds,
        "Params (M)": row.million_parameters,
        "published_search_cost": row.search_cost,
        "source": " ".join([f"{published.source}.", *published.footnotes]),
    }


def _setting(setting: Setting) -> Line:
    return {"dataset": setting.dataset, "images": setting.images, **setting.threat.model_dump()}


def _about(run: RunInfo) -> Line:
    return {"reduced": run.reduced, "command": run.command, "hardware": run.hardware}


def _figure_header(name: str, unit: str = "%") -> list[str]:
    return [f"{name} ({unit})", f"{name} sd", f"{name} seeds"]


def _figure(name: str, figure: Figure, unit: str = "%", scale: float = 100) -> Line:
    values: list[Value] = [
        figure.status if figure.mean is None else round(figure.mean * scale, 6),
        None if figure.sd is None else round(figure.sd * scale, 6),
        f"{figure.seeds} of {figure.planned}",  # a spreadsheet would read 2/3 as a date
    ]
    return dict(zip(_figure_header(name, unit), values, strict=True))


def _warnings(warnings: Sequence[Caveat]) -> str:
    """The first message of each code."""
    messages: dict[str, str] = {}
    for warning in warnings:
        messages.setdefault(warning.code, warning.message)
    return " | ".join(f"{code}: {message}" for code, message in messages.items())


def _inert(value: Value) -> Value:
    """A spreadsheet runs text that starts like a formula."""
    if not isinstance(value, str):
        return value
    text = one_line(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def csv_text(header: list[str], lines: Iterable[Line]) -> str:
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(map(_inert, header))
    writer.writerows([_inert(line.get(name)) for name in header] for line in lines)
    return output.getvalue()
