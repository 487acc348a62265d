"""Finding the header and rows of a CSV file, as spreadsheets save it."""

import csv
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from robustbench_nas.core.csv_rows import csv_rows
from robustbench_nas.core.errors import InputError

MAX_MEGABYTES = 50
_HEADER_WITHIN = 20


@dataclass(frozen=True)
class TableFile:
    lines: list[int]
    """Where each row is in the file."""
    columns: dict[str, list[str]]


def read_table_file(path: Path, is_decision: Callable[[str], bool]) -> TableFile:
    """Reads a table's file. The header is the first row that names a decision and something else."""
    try:
        rows = [(line, _tidied(cells)) for line, cells in csv_rows(_read_text(path))]
    except csv.Error as error:
        raise InputError(f"it is not a CSV file ({error}).") from None
    headers = [
        (line, cells)
        for line, cells in rows[:_HEADER_WITHIN]
        if sum(map(bool, cells)) > 1 and any(map(is_decision, cells))
    ]
    if not headers:
        raise InputError(
            "no header names the decision columns. Separate columns with commas, "
            "and name the decisions like --decisions 'edge*' or --decisions op1,op2."
        )
    start, names = max(headers, key=lambda header: sum(map(is_decision, header[1])))
    return _columns(names, [row for row in rows if row[0] > start])


def _read_text(path: Path) -> str:
    if path.stat().st_size > MAX_MEGABYTES * 2**20:
        raise InputError(
            f"it is over the limit of {MAX_MEGABYTES} MB. Remove the columns that you don't need."
        )
    try:
        return unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError("it is not UTF-8 text. Save it as CSV UTF-8.") from None


def _tidied(row: list[str]) -> list[str]:
    cells = [" ".join(cell.split()) for cell in row]
    while not cells[-1]:
        cells.pop()
    return cells


def _columns(names: list[str], rows: list[tuple[int, list[str]]]) -> TableFile:
    for name, uses in Counter(filter(None, names)).items():
        if uses > 1:
            raise InputError(f"{uses} columns are called {name!r}. Rename or remove one.")
    if not rows:
        raise InputError("there are no rows below the header.")
    for line, cells in rows:
        if len(cells) > len(names):
            raise InputError(
                f"line {line} has {len(cells)} cells, but the header has {len(names)}. "
                "Name every column, and write decimals with a point."
            )
        cells.extend([""] * (len(names) - len(cells)))
    # A column without a name is a margin or a data frame's index.
    columns = {name: [cells[index] for _, cells in rows] for index, name in enumerate(names) if name}
    return TableFile([line for line, _ in rows], columns)
