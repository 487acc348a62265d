"""A column of any table: a cell of each row for people to read, and fields for spreadsheets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from robustbench_nas.core.published import PublishedRow
from robustbench_nas.reporting.results.statistic import Statistic
from robustbench_nas.reporting.tables.legend import BLANK, RowWriter
from robustbench_nas.reporting.tables.text_table import Cell, Header

Value = str | float | None
Fields = dict[str, Value]
Row_contra = TypeVar("Row_contra", contravariant=True)


@dataclass(frozen=True)
class Column(Generic[Row_contra]):
    header: Header
    cell: Callable[[Row_contra, RowWriter], Cell]
    field_names: Sequence[str] = ()
    values: Callable[[Row_contra], Sequence[Value]] = lambda _: ()
    """For the first of `field_names`, or all."""
    published: Callable[[PublishedRow], Value] = lambda _: None
    """What a paper prints in this column, if anything."""
    published_values: Callable[[PublishedRow], Sequence[Value]] | None = None
    """The values that a published row gives. By default, that is the first field."""

    def fields(self, row: Row_contra) -> Fields:
        return dict(zip(self.field_names, self.values(row), strict=False))

    def has_a_number(self, row: Row_contra) -> bool:
        return any(isinstance(value, float) for value in self.values(row))

    def published_cell(self, row: PublishedRow) -> Cell:
        value = self.published(row)
        return BLANK if value is None else Cell(str(value))

    def published_fields(self, row: PublishedRow) -> Fields:
        values = self.published_values(row) if self.published_values else [self.published(row)]
        return dict(zip(self.field_names, values, strict=False))


def statistic_column(
    header: Header,
    statistic: Callable[[Row_contra], Statistic | None],
    worded: Callable[[Statistic, RowWriter], Cell],
    published: Callable[[PublishedRow], Value] = lambda _: None,
    *,
    name: str | None = None,
    unit: str = "%",
    scale: float = 100,
) -> Column[Row_contra]:
    """Makes a column of means over seeds. A spreadsheet gets the mean, deviation and count apart."""

    def values(row: Row_contra) -> list[Value]:
        if (found := statistic(row)) is None:
            return []
        return [
            found.status if found.mean is None else round(found.mean * scale, 6),
            None if found.sd is None else round(found.sd * scale, 6),
            f"{found.seeds} of {found.planned}",  # A spreadsheet would read 2/3 as a date.
        ]

    return Column(
        header,
        lambda row, writer: worded(found, writer) if (found := statistic(row)) else BLANK,
        [f"{name or header.title} {part}" for part in (f"({unit})", "sd", "seeds")],
        values,
        published,
    )
