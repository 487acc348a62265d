"""The columns of a grid's tables. To add one, make it here and name it in a layout."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import floor, log10
from operator import attrgetter

from robustbench_nas.core.published import PublishedRow
from robustbench_nas.reporting.results.costs import Costs
from robustbench_nas.reporting.results.leaderboard import LeaderboardRow
from robustbench_nas.reporting.results.statistic import Statistic
from robustbench_nas.reporting.results.tables import MeasuredRow, TableResult
from robustbench_nas.reporting.tables.column import Column, Value, statistic_column
from robustbench_nas.reporting.tables.legend import BLANK, RowWriter
from robustbench_nas.reporting.tables.text_table import Cell, Header

_OUR_FIELDS = (
    "Clean",
    "Worst case",
    "Params",
    "Multiply-adds",
    "Training time",
    "Search time",
    "Min",
    "Epoch",
    "Held-out loss",
    "Proved",
    "Balanced clean",
    "Balanced worst",
)
RowColumn = Column[MeasuredRow]


def attack_title(column: str, table: TableResult) -> str:
    unsaid = column in table.black_box and "black-box" not in column.lower()
    return f"{column} (black-box)" if unsaid else column


def _attack_field(column: str, table: TableResult) -> str:
    """Names an attack's field in a spreadsheet, so that it does not take the name of one of ours."""
    title = attack_title(column, table)
    return f"{title} (attack)" if title in _OUR_FIELDS else title


def with_source(row: MeasuredRow | PublishedRow) -> str:
    """Returns the network's name, with the source of its black-box images."""
    return f"{row.network} ({row.transfer_source})" if row.transfer_source else row.network


def network(name: Callable[[MeasuredRow], str]) -> RowColumn:
    header = Header("Network", numeric=False)
    return Column(
        header, lambda row, writer: Cell(name(row), writer.marks(row.warnings)), published=with_source
    )


def sweep(name: str) -> RowColumn:
    return Column(
        Header(name),
        lambda row, _: Cell(f"{row.sweep.value:g}") if row.sweep else BLANK,
        ("sweep", "sweep_value"),
        lambda row: (row.sweep.name, row.sweep.value) if row.sweep else (),
    )


def _accuracy(statistic: Statistic, writer: RowWriter) -> Cell:
    return Cell(writer.percent(statistic), writer.marks(statistic.warnings), writer.score(statistic))


def attack(column: str, table: TableResult) -> RowColumn:
    return statistic_column(
        Header(attack_title(column, table), block="black-box" if column in table.black_box else "white-box"),
        lambda row: row.attacks.get(column),
        _accuracy,
        lambda row: row.under(column),
        name=_attack_field(column, table),
    )


def _clean_and_worst_case(row: MeasuredRow, writer: RowWriter) -> Cell:
    clean, worst = writer.percent(row.clean), writer.percent(row.worst_case)
    text = worst if row.clean.mean is None else f"{clean} / {worst}"
    warnings = row.warnings + row.worst_case.warnings
    if row.certified and row.clean.mean is not None:
        text, warnings = f"{text} / {writer.percent(row.certified)}", warnings + row.certified.warnings
    return Cell(text, writer.marks(warnings), writer.score(row.worst_case))


def _millions(statistic: Statistic, writer: RowWriter, *, digits: int, decimals: int) -> Cell:
    """Writes millions with `decimals`, or with as many as it takes to show `digits` of a small number."""
    statistic = statistic.model_copy(update={"sd": statistic.sd or None})  # Most networks have one size.
    return Cell(
        writer.number(statistic, 1e-6, max(decimals, 5 + digits - floor(log10(statistic.mean or 1e9))))
    )


def _seconds(statistic: Statistic, writer: RowWriter) -> Cell:
    return Cell(writer.number(statistic, 1, 1 if (statistic.mean or 0) >= 100 else 3))


def _duration(seconds: Statistic, writer: RowWriter, where: str = "") -> Cell:
    mean = seconds.mean or 0
    unit, length = ("h", 3600) if mean >= 3600 else ("min", 60) if mean >= 60 else ("s", 1)
    return Cell(writer.number(seconds, 1 / length, 2 if unit == "h" else 1, f" {unit}{where}"))


def _search_cost(row: MeasuredRow, writer: RowWriter) -> Cell:
    if (cost := row.search_cost) is None:
        return BLANK
    devices = "/".join(sorted({"CPU" if device == "cpu" else "GPU" for device in cost.devices}))
    return _duration(cost.seconds, writer, f" on {devices}")


def _time(
    header: Header,
    statistic: Callable[[MeasuredRow], Statistic | None],
    published: Callable[[PublishedRow], Value],
    name: str | None = None,
) -> RowColumn:
    return statistic_column(header, statistic, _seconds, published, name=name, unit="s", scale=1)


def attack_time(column: str, table: TableResult) -> RowColumn:
    return _time(
        Header(column, block="attacks"),
        lambda row: row.timing.attacks.get(column) if row.timing else None,
        lambda row: row.under(column),
        f"{_attack_field(column, table)} time",
    )


def epoch_ratio(table: TableResult) -> RowColumn:
    """Returns an epoch's time over that of the first row under the same heading."""

    def seconds(row: MeasuredRow) -> float | None:
        return row.timing.epoch.mean if row.timing and row.timing.epoch else None

    def ratio(own: float | None, first: float | None) -> str | None:
        return f"{own / first:.2f}" if own and first else None

    firsts = {group.setting: seconds(group.rows[0]) for group in table.measured}
    return Column(
        Header("Ratio", block="epoch"),
        lambda row, writer: Cell(ratio(seconds(row), firsts[writer.setting]) or BLANK.text),
        published=lambda row: ratio(
            row.epoch_seconds, table.published.rows[0].epoch_seconds if table.published else None
        ),
    )


DEFENSE: Column[MeasuredRow | LeaderboardRow] = Column(
    Header("Defense", numeric=False),
    lambda row, _: Cell(row.defense),
    ["defense"],
    lambda row: [row.defense],
    lambda row: row.defense,
)
CLEAN: RowColumn = statistic_column(
    Header("Clean", block="white-box"), lambda row: row.clean, _accuracy, lambda row: row.clean
)
PROVED: RowColumn = statistic_column(Header("Proved", block="proved"), lambda row: row.certified, _accuracy)
BALANCED: list[RowColumn] = [
    statistic_column(Header("Balanced clean", block="balanced"), lambda row: row.balanced_clean, _accuracy),
    statistic_column(
        Header("Balanced worst", block="balanced"), lambda row: row.balanced_worst_case, _accuracy
    ),
]
PROVED_NOTE = "Proved is a lower bound: no attack within the threat model can break those images."
MINIMUM: RowColumn = statistic_column(
    Header("Min", block="white-box"), lambda row: row.minimum, _accuracy, lambda row: row.minimum
)
WORST_CASE: RowColumn = replace(
    statistic_column(Header("Worst case"), attrgetter("worst_case"), _accuracy), cell=_clean_and_worst_case
)
"""A cell of a cross table, which shows clean accuracy too."""
HELD_OUT_LOSS: RowColumn = statistic_column(
    Header("Held-out loss", block="loss"),
    lambda row: row.held_out_loss,
    lambda loss, writer: Cell(writer.number(loss, 1, 3)),
    unit="nats",
    scale=1,
)
EPOCH_TIME = _time(
    Header("Epoch", block="epoch"),
    lambda row: row.timing.epoch if row.timing else None,
    lambda row: row.epoch_seconds,
)
SHARED_COSTS: list[Column[Costs]] = [
    statistic_column(
        Header("Mult-adds (M)", block="cost"),
        lambda row: row.multiply_adds,
        partial(_millions, digits=3, decimals=0),
        name="Multiply-adds",
        unit="M",
        scale=1e-6,
    ),
    statistic_column(
        Header("Training", block="cost"),
        lambda row: row.training_seconds,
        _duration,
        name="Training time",
        unit="s",
        scale=1,
    ),
]
"""The leaderboard has these too."""
COSTS: list[RowColumn] = [
    statistic_column(
        Header("Params (M)", block="cost"),
        lambda row: row.parameters,
        partial(_millions, digits=2, decimals=3),
        lambda row: row.million_parameters,
        name="Params",
        unit="M",
        scale=1e-6,
    ),
    *SHARED_COSTS,
    replace(
        _time(
            Header("Search cost", block="cost"),
            lambda row: row.search_cost.seconds if row.search_cost else None,
            lambda row: row.search_cost,
            "Search time",
        ),
        cell=_search_cost,
        published_values=lambda _: (),  # A paper gives its cost in words, which do not belong among seconds.
    ),
    Column(
        Header("Search method", numeric=False, block="cost"),
        lambda row, _: Cell(row.search_method),
        ("search_hardware", "search_method", "published_search_cost"),
        lambda row: ("; ".join(row.search_cost.hardware) if row.search_cost else None, row.search_method),
        lambda row: row.search_method,
        lambda row: (None, row.search_method, row.search_cost),
    ),
]
