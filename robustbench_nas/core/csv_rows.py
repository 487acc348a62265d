"""Splitting a table's text into rows, whichever delimiter a spreadsheet or a script gave it."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from itertools import islice

# Of equally good ones the first wins, since commas also stand in decimals.
_DELIMITERS = "\t;,| "
_ROWS_TRIED = 1000


def csv_rows(text: str) -> list[tuple[int, list[str]]]:
    """Returns each row that isn't blank, with its line's number. It may raise `csv.Error`.

    The delimiter is the one that gives the most rows the same number of cells.
    """

    def evenness(delimiter: str) -> float:
        widths = Counter(len(cells) for _, cells in islice(_rows(text, delimiter), _ROWS_TRIED))
        del widths[1]
        # Titles and cells have spaces of their own, so spaces must win clearly.
        return max(widths.values(), default=0) / (2 if delimiter == " " else 1)

    return list(_rows(text, max(_DELIMITERS, key=evenness)))


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    lines = (line.strip(" \n") + "\n" for line in io.StringIO(text))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            yield reader.line_num, cells
