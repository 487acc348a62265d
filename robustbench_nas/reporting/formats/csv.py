"""Tables and the leaderboard as CSV: one header, and lines that each stand alone."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import TypeVar

from robustbench_nas.core.results import ResultWarning
from robustbench_nas.reporting.results.model_groups import Setting
from robustbench_nas.reporting.results.run_results import RunInfo, RunResults
from robustbench_nas.reporting.results.tables import TableResult
from robustbench_nas.reporting.tables import leaderboard
from robustbench_nas.reporting.tables.column import Column, Fields, Value
from robustbench_nas.reporting.tables.layouts import layout_of
from robustbench_nas.reporting.tables.text_table import one_line

_Row = TypeVar("_Row")
_NAMES = ["network", "defense", "transfer_source"]
_SETTING = ["dataset", "norm", "eps", "images"]
_RUN = ["reduced", "command", "hardware"]


def table_csv(table: TableResult, run: RunInfo) -> str:
    layout, about = layout_of(table), about_run(run)
    columns = layout.exported()
    lines: list[Fields] = [
        {
            "origin": "measured",
            **_setting(group.setting),
            **row.model_dump(include=set(_NAMES)),
            **_fields(row, columns),
            "warnings": joined_warnings(row.warnings + row.worst_case.warnings),
            **about,
        }
        for group in table.measured
        for row in group.rows
    ]
    if published := table.published:
        lines += (
            {
                "origin": "published",
                **row.model_dump(include={"dataset", *_NAMES}),
                **(row.threat.model_dump() if row.threat else {}),
                **layout.published_fields(row),
                "source": " ".join([f"{published.source}.", *published.footnotes]),
            }
            for row in published.rows
        )
    names = [name for column in columns for name in column.field_names]
    setting = _setting_names(group.setting for group in table.measured)
    return csv_text(["origin", *setting, *_NAMES, *names, "warnings", "source", *_RUN], lines)


def leaderboard_csv(report: RunResults) -> str:
    about = about_run(report.run)
    lines = (
        {
            **_setting(ranking.setting),
            **_fields(row, leaderboard.columns_of(report)),
            "attacks": "; ".join(row.attacks),
            "warnings": joined_warnings(row.warnings),
            **about,
        }
        for ranking in report.rankings
        for row in ranking.rows
    )
    names = [name for column in leaderboard.columns_of(report) for name in column.field_names]
    setting = _setting_names(ranking.setting for ranking in report.rankings)
    return csv_text([*setting, *names, "attacks", "warnings", *_RUN], lines)


def _fields(row: _Row, columns: Sequence[Column[_Row]]) -> Fields:
    return {name: value for column in columns for name, value in column.fields(row).items()}


def _setting_names(settings: Iterable[Setting]) -> list[str]:
    return list(dict.fromkeys([*_SETTING, *(name for setting in settings for name in _setting(setting))]))


def _setting(setting: Setting) -> Fields:
    own: Fields = {"dataset": setting.dataset, "images": setting.images, **setting.threat.flat()}
    # A filter on one norm must not take a joint ranking for that norm's.
    return {**own, "norm": setting.threats, "eps": None} if setting.also else own


def about_run(run: RunInfo) -> Fields:
    return {"reduced": run.reduced, "command": run.command, "hardware": run.hardware}


def joined_warnings(warnings: Sequence[ResultWarning]) -> str:
    """Returns the first message of each code."""
    messages: dict[str, str] = {}
    for warning in warnings:
        messages.setdefault(warning.code, warning.message)
    return " | ".join(f"{code}: {message}" for code, message in messages.items())


def _inert(value: Value) -> Value:
    """Quote text that starts like a formula, which a spreadsheet would run."""
    if not isinstance(value, str):
        return value
    text = one_line(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def csv_text(header: list[str], lines: Iterable[Fields]) -> str:
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(map(_inert, header))
    writer.writerows([_inert(line.get(name)) for name in header] for line in lines)
    return output.getvalue()
