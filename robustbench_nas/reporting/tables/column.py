"""What a column must say about itself for every format to render it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

from robustbench_nas.reporting.results.published import PublishedRow
from robustbench_nas.reporting.results.statistic import Statistic
from robustbench_nas.reporting.tables.legend import BLANK, RowWriter
from robustbench_nas.reporting.tables.text_table import Cell, Header

Value = str | float | None
Fields = dict[str, Value]
Row_contra = TypeVar("Row_contra", contravariant=True)


class Column(ABC, Generic[Row_contra]):
    """One cell of each row for people to read, and one or more fields for spreadsheets."""

    header: Header
    field_names: Sequence[str]

    @abstractmethod
    def cell(self, row: Row_contra, writer: RowWriter) -> Cell: ...

    @abstractmethod
    def fields(self, row: Row_contra) -> Fields:
        """Values by the names in `field_names`. A name that is left out gets an empty field."""

    def published(self, row: PublishedRow) -> Value:
        """What a paper prints in this column, if anything."""
        return None

    def published_cell(self, row: PublishedRow) -> Cell:
        value = self.published(row)
        return BLANK if value is None else Cell(str(value))

    def published_fields(self, row: PublishedRow) -> Fields:
        return {self.field_names[0]: self.published(row)}


class StatisticColumn(Column[Row_contra]):
    """A mean over seeds. A spreadsheet gets the mean, the standard deviation and the count apart."""

    unit = "%"
    scale = 100.0

    def __init__(self, header: Header, name: str | None = None) -> None:
        name = name or header.title
        self.header = header
        self.field_names = [f"{name} ({self.unit})", f"{name} sd", f"{name} seeds"]

    @abstractmethod
    def statistic(self, row: Row_contra) -> Statistic | None:
        """None if the row doesn't have this column."""

    @abstractmethod
    def worded(self, statistic: Statistic, writer: RowWriter) -> Cell: ...

    def cell(self, row: Row_contra, writer: RowWriter) -> Cell:
        statistic = self.statistic(row)
        return self.worded(statistic, writer) if statistic else BLANK

    def fields(self, row: Row_contra) -> Fields:
        if (statistic := self.statistic(row)) is None:
            return {}
        mean, sd, seeds = self.field_names
        return {
            mean: statistic.status if statistic.mean is None else round(statistic.mean * self.scale, 6),
            sd: None if statistic.sd is None else round(statistic.sd * self.scale, 6),
            seeds: f"{statistic.seeds} of {statistic.planned}",  # A spreadsheet would read 2/3 as a date.
        }
