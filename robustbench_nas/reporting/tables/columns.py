"""The columns of a grid's tables. To add one, write a class here and name it in a layout."""

from math import floor, log10

from robustbench_nas.reporting.results.leaderboard import LeaderboardRow
from robustbench_nas.reporting.results.published import PublishedRow
from robustbench_nas.reporting.results.statistic import Statistic
from robustbench_nas.reporting.results.tables import MeasuredRow, TableResult
from robustbench_nas.reporting.tables.column import Column, Fields, StatisticColumn, Value
from robustbench_nas.reporting.tables.legend import BLANK, RowWriter
from robustbench_nas.reporting.tables.text_table import Cell, Header

_OUR_FIELDS = ("Clean", "Worst case", "Params", "Search time", "Min", "Epoch", "Held-out loss")


def attack_title(column: str, table: TableResult) -> str:
    unsaid = column in table.black_box and "black-box" not in column.lower()
    return f"{column} (black-box)" if unsaid else column


def _attack_field(column: str, table: TableResult) -> str:
    """In a spreadsheet, a user's attack must not take the name of one of our own columns."""
    title = attack_title(column, table)
    return f"{title} (attack)" if title in _OUR_FIELDS else title


class Network(Column[MeasuredRow]):
    """The network's name, with the source of its black-box images."""

    header = Header("Network", numeric=False)
    field_names = ("network",)

    def name(self, row: MeasuredRow) -> str:
        return _with_source(row)

    def cell(self, row: MeasuredRow, writer: RowWriter) -> Cell:
        return Cell(self.name(row), writer.marks(row.warnings))

    def fields(self, row: MeasuredRow) -> Fields:
        return {"network": row.network}

    def published(self, row: PublishedRow) -> Value:
        return _with_source(row)


def _with_source(row: MeasuredRow | PublishedRow) -> str:
    return f"{row.network} ({row.transfer_source})" if row.transfer_source else row.network


class SweptNetwork(Network):
    """The network's name with its place in the sweep, for a table that has no column for the sweep."""

    def name(self, row: MeasuredRow) -> str:
        return row.label


class Defense(Column[MeasuredRow | LeaderboardRow]):
    header = Header("Defense", numeric=False)
    field_names = ("defense",)

    def cell(self, row: MeasuredRow | LeaderboardRow, writer: RowWriter) -> Cell:
        return Cell(row.defense)

    def fields(self, row: MeasuredRow | LeaderboardRow) -> Fields:
        return {"defense": row.defense}

    def published(self, row: PublishedRow) -> Value:
        return row.defense


class Sweep(Column[MeasuredRow]):
    field_names = ("sweep", "sweep_value")

    def __init__(self, name: str) -> None:
        self.header = Header(name)

    def cell(self, row: MeasuredRow, writer: RowWriter) -> Cell:
        return Cell(f"{row.sweep.value:g}") if row.sweep else BLANK

    def fields(self, row: MeasuredRow) -> Fields:
        return {"sweep": row.sweep.name, "sweep_value": row.sweep.value} if row.sweep else {}


class _Accuracy(StatisticColumn[MeasuredRow]):
    def worded(self, statistic: Statistic, writer: RowWriter) -> Cell:
        return Cell(writer.percent(statistic), writer.marks(statistic.warnings), writer.score(statistic))


class Clean(_Accuracy):
    def __init__(self) -> None:
        super().__init__(Header("Clean", block="white-box"))

    def statistic(self, row: MeasuredRow) -> Statistic:
        return row.clean

    def published(self, row: PublishedRow) -> Value:
        return row.clean


class Attack(_Accuracy):
    def __init__(self, column: str, table: TableResult) -> None:
        block = "black-box" if column in table.black_box else "white-box"
        super().__init__(Header(attack_title(column, table), block=block), _attack_field(column, table))
        self.column = column

    def statistic(self, row: MeasuredRow) -> Statistic | None:
        return row.attacks.get(self.column)

    def published(self, row: PublishedRow) -> Value:
        return row.attacks.get(self.column)


class Minimum(_Accuracy):
    def __init__(self) -> None:
        super().__init__(Header("Min", block="white-box"))

    def statistic(self, row: MeasuredRow) -> Statistic | None:
        return row.minimum

    def published(self, row: PublishedRow) -> Value:
        return row.minimum


class CleanAndWorstCase(_Accuracy):
    """A cell of a cross table. A spreadsheet gets the worst case here, and `Clean` beside it."""

    def __init__(self) -> None:
        super().__init__(Header("Worst case"))

    def statistic(self, row: MeasuredRow) -> Statistic:
        return row.worst_case

    def cell(self, row: MeasuredRow, writer: RowWriter) -> Cell:
        clean, worst = writer.percent(row.clean), writer.percent(row.worst_case)
        text = worst if row.clean.mean is None else f"{clean} / {worst}"
        return Cell(text, writer.marks(row.warnings + row.worst_case.warnings), writer.score(row.worst_case))


class HeldOutLoss(StatisticColumn[MeasuredRow]):
    unit, scale = "nats", 1

    def __init__(self) -> None:
        super().__init__(Header("Held-out loss", block="loss"))

    def statistic(self, row: MeasuredRow) -> Statistic | None:
        return row.held_out_loss

    def worded(self, statistic: Statistic, writer: RowWriter) -> Cell:
        return Cell(writer.number(statistic, 1, 3))


class Parameters(StatisticColumn[MeasuredRow]):
    unit, scale = "M", 1e-6

    def __init__(self) -> None:
        super().__init__(Header("Params (M)", block="cost"), "Params")

    def statistic(self, row: MeasuredRow) -> Statistic:
        return row.parameters

    def worded(self, statistic: Statistic, writer: RowWriter) -> Cell:
        # Three decimals, or as many as it takes to show two digits of a tiny network.
        decimals = max(3, 7 - floor(log10(statistic.mean or 1e6)))
        return Cell(writer.number(statistic, self.scale, decimals))

    def published(self, row: PublishedRow) -> Value:
        return row.million_parameters


class _Seconds(StatisticColumn[MeasuredRow]):
    unit, scale = "s", 1

    def worded(self, statistic: Statistic, writer: RowWriter) -> Cell:
        return Cell(writer.number(statistic, 1, 1 if (statistic.mean or 0) >= 100 else 3))


class SearchTime(_Seconds):
    def __init__(self) -> None:
        super().__init__(Header("Search cost", block="cost"), "Search time")

    def statistic(self, row: MeasuredRow) -> Statistic | None:
        return row.search_cost.seconds if row.search_cost else None

    def cell(self, row: MeasuredRow, writer: RowWriter) -> Cell:
        if (cost := row.search_cost) is None:
            return BLANK
        seconds = cost.seconds.mean or 0
        unit, length = ("h", 3600) if seconds >= 3600 else ("min", 60) if seconds >= 60 else ("s", 1)
        devices = "/".join(sorted({"CPU" if device == "cpu" else "GPU" for device in cost.devices}))
        return Cell(writer.number(cost.seconds, 1 / length, 2 if unit == "h" else 1, f" {unit} on {devices}"))

    def published(self, row: PublishedRow) -> Value:
        return row.search_cost

    def published_fields(self, row: PublishedRow) -> Fields:
        return {}  # A paper gives its cost in words, which do not belong among seconds.


class SearchMethod(Column[MeasuredRow]):
    """A spreadsheet also gets what else is known of the search in words."""

    header = Header("Search method", numeric=False, block="cost")
    field_names = ("search_hardware", "search_method", "published_search_cost")

    def cell(self, row: MeasuredRow, writer: RowWriter) -> Cell:
        return Cell(row.search_method)

    def fields(self, row: MeasuredRow) -> Fields:
        hardware = "; ".join(row.search_cost.hardware) if row.search_cost else None
        return {"search_hardware": hardware, "search_method": row.search_method}

    def published(self, row: PublishedRow) -> Value:
        return row.search_method

    def published_fields(self, row: PublishedRow) -> Fields:
        return {"search_method": row.search_method, "published_search_cost": row.search_cost}


class EpochTime(_Seconds):
    def __init__(self) -> None:
        super().__init__(Header("Epoch", block="epoch"))

    def statistic(self, row: MeasuredRow) -> Statistic | None:
        return row.timing.epoch if row.timing else None

    def published(self, row: PublishedRow) -> Value:
        return row.epoch_seconds


class EpochRatio(Column[MeasuredRow]):
    """An epoch's time over that of the first row under the same heading."""

    header = Header("Ratio", block="epoch")
    field_names = ()

    def __init__(self, table: TableResult) -> None:
        self._first = {group.setting: _epoch_seconds(group.rows[0]) for group in table.measured}
        self._first_published = table.published.rows[0].epoch_seconds if table.published else None

    def cell(self, row: MeasuredRow, writer: RowWriter) -> Cell:
        ratio = _ratio(_epoch_seconds(row), self._first[writer.setting])
        return Cell(ratio) if ratio else BLANK

    def fields(self, row: MeasuredRow) -> Fields:
        return {}

    def published(self, row: PublishedRow) -> Value:
        return _ratio(row.epoch_seconds, self._first_published)


def _epoch_seconds(row: MeasuredRow) -> float | None:
    return row.timing.epoch.mean if row.timing and row.timing.epoch else None


def _ratio(seconds: float | None, first: float | None) -> str | None:
    return f"{seconds / first:.2f}" if seconds and first else None


class AttackTime(_Seconds):
    def __init__(self, column: str, table: TableResult) -> None:
        super().__init__(Header(column, block="attacks"), f"{_attack_field(column, table)} time")
        self.column = column

    def statistic(self, row: MeasuredRow) -> Statistic | None:
        return row.timing.attacks.get(self.column) if row.timing else None

    def published(self, row: PublishedRow) -> Value:
        return row.attacks.get(self.column)
