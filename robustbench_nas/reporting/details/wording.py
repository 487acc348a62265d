"""A table of details as people read it, and as CSV."""

import math

from robustbench_nas.reporting.details.table import DetailRow, DetailTable, Quantity
from robustbench_nas.reporting.formats.csv import about_run, csv_text, joined_warnings
from robustbench_nas.reporting.results.run_results import RunInfo
from robustbench_nas.reporting.tables.column import Fields
from robustbench_nas.reporting.tables.legend import BLANK, Legend
from robustbench_nas.reporting.tables.text_table import Cell, Header, Section, TextTable

_DIGITS = 3


def detail_text(table: DetailTable, run: RunInfo) -> TextTable:
    legend, columns = Legend(), [column for column in table.columns if column.shown]

    def cells(row: DetailRow) -> list[Cell]:
        name = Cell(row.name, legend.marks(row.name, row.warnings))
        return [name, *(_cell(legend, row, column) for column in columns)]

    sections = [Section(title, list(map(cells, rows))) for title, rows in table.sections().items()]
    return TextTable(
        title=table.title,
        headers=[
            Header(table.tested, numeric=False),
            *(Header(column.title, block=column.title) for column in columns),
        ],
        sections=sections,
        reduced=run.reduced,
        warnings=legend.warnings(),
        notes=[*table.notes, *legend.notes()],
        name=f"details/{table.name}",
        quiet=legend.quiet(),
    )


def _cell(legend: Legend, row: DetailRow, column: Quantity) -> Cell:
    if (value := row.values.get(column.title)) is None:
        return BLANK
    magnitude = math.floor(math.log10(abs(value.mean))) if value.mean else 0
    decimals = {"percent": 1, "count": 0}.get(column.unit, max(0, _DIGITS - 1 - magnitude))
    return Cell(legend.number(row.name, value, 100 if column.unit == "percent" else 1, decimals))


def detail_csv(table: DetailTable, run: RunInfo) -> str:
    """Writes a line for each result. Percentages are written as fractions."""
    lines: list[Fields] = [
        {
            "setting": row.section,
            "row": row.name,
            "column": title,
            **value.model_dump(include={"mean", "sd", "seeds"}),
            "warnings": joined_warnings(row.warnings),
            **about_run(run),
        }
        for row in table.rows
        for title, value in row.values.items()
    ]
    return csv_text(["setting", "row", "column", "mean", "sd", "seeds", "warnings", *about_run(run)], lines)
