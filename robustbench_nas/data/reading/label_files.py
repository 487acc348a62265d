"""A text file that gives each image of a folder its label."""

import csv
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path, PurePosixPath

from robustbench_nas.core.errors import InputError

SUFFIXES = (".csv", ".tsv", ".txt")
_DELIMITERS = ",;\t| "
_MOST_BYTES = 2**28
_ROWS_TRIED = 2000
# Whole headings, without case or punctuation. Beside one of the first, a "target" is what an attack aims at.
_TRUTH = re.compile(
    r"(true|truth|groundtruth|gt|actual)(label|class|category)?(id|index|name)?|(label|y)true"
)
_LABEL = re.compile(r"(label|class|category|target)(s|es|id|idx|index|name)?|y")


class NotLabels(InputError):
    """The file names none of the images, so it is about something else."""


@dataclass(frozen=True)
class LabelFile:
    path: Path
    label_of: dict[Path, str]
    """For each image, in the file's order."""
    absent: list[str]
    """The names in the file that no image has."""


def read_label_file(path: Path, images: Sequence[Path], column: str | None) -> LabelFile:
    """A table with an image in each row. `column` is the heading, or the number from 1, of the labels."""
    lines, named = _lines(path), _Names(images)
    tried = [lines[0], *islice(filter(named.may_be_in, lines[1:]), _ROWS_TRIED)]
    _, delimiter, name_column = max(
        ((*named.evidence(rows, index), -index), delimiter, index)
        for delimiter in _DELIMITERS
        for rows in [_rows(tried, delimiter)]
        for index in range(max(map(len, rows), default=1))
    )
    rows = _rows(lines, delimiter)
    found = [named.find(_cell(row, name_column)) for row in rows]
    if not any(found) or max(map(len, rows)) < 2:
        raise NotLabels(
            f"{path} does not pair images with labels. Give it a row for each image, such as cat_1.png,3."
        )
    first = next(index for index, image in enumerate(found) if image)
    above = [row for row in rows[:first] if _is_header(row, rows[first], name_column)]
    # Of a header of several rows, the lowest that speaks of labels is over the right column.
    telling = [row for row in above if _labelled_by(row, range(len(row)))]
    headings = telling[-1] if telling else next(iter(above), [])
    label_column = _label_column(path, headings, rows[first:], name_column, column)
    label_of: dict[Path, str] = {}
    for image, row in zip(found, rows, strict=True):
        label = _as_label(_cell(row, label_column))
        if image and label and label_of.setdefault(image, label) != label:
            raise InputError(f"{path} labels {image.name} both {label_of[image]!r} and {label!r}. Keep one.")
    if unlabelled := [image for image in images if image not in label_of]:
        raise InputError(
            f"{path} has no label for {len(unlabelled)} of the images, such as {unlabelled[0]}. "
            "Label or remove them."
        )
    _check_spellings(path, set(label_of.values()))
    start = rows.index(headings) + 1 if headings else first
    absent = [
        row[name_column]
        for row, image in zip(rows[start:], found[start:], strict=True)
        if not image and len(row) == len(rows[first]) and row[name_column] and row != headings
    ]
    return LabelFile(path, label_of, absent)


def read_lines(path: Path) -> list[str]:
    """Those that are not blank."""
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise NotLabels(f"{path} has over {_MOST_BYTES // 2**20} MB, too much for a list of labels.")
        return [line for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    except OSError as error:
        raise NotLabels(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise NotLabels(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _cell(row: Sequence[str], column: int) -> str:
    return row[column] if column < len(row) else ""


def _as_label(cell: str) -> str:
    """Spreadsheets, pandas and NumPy write the class 3 as 3,0 or 3.0 or 3e+00."""
    if re.fullmatch(r"\d+([.,]\d*)?(e[+-]\d+)?", cell, re.IGNORECASE):
        number = float(cell.replace(",", "."))
        return str(int(number)) if number.is_integer() else str(number)
    return unicodedata.normalize("NFC", cell)


def _check_spellings(path: Path, labels: set[str]) -> None:
    """One class under two spellings would shift the labels of all that sort after it."""
    seen: dict[str, str] = {}
    for label in sorted(labels):
        plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        # Single letters may well be classes in both cases.
        if len(label) > 1 and seen.setdefault(plain, label) != label:
            raise InputError(f"{path} has both {seen[plain]!r} and {label!r}. Spell each class in one way.")


def _lines(path: Path) -> list[str]:
    return [line for line in read_lines(path) if not line.lstrip().startswith("#")] or [""]


def _rows(lines: Sequence[str], delimiter: str) -> list[list[str]]:
    try:
        rows = csv.reader((line.strip(" ") for line in lines), delimiter=delimiter, skipinitialspace=True)
        return [cells for row in rows if any(cells := [cell.strip() for cell in row])]
    except csv.Error:
        return []


class _Names:
    """Finds an image by as much of its path as a table gives, with or without its suffix."""

    def __init__(self, images: Sequence[Path]) -> None:
        self._by_end: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        for image in images:
            folders = image.parent.parts
            for name, depth in product({image.stem, image.name}, range(len(folders) + 1)):
                self._by_end[name, *folders[len(folders) - depth :]].append(image)
        self._words = {word for image in images for word in re.findall(r"\w+", image.stem)}

    def may_be_in(self, line: str) -> bool:
        """A quick test, since a table may have a million rows for images that are not here."""
        return not self._words or not self._words.isdisjoint(re.findall(r"\w+", line))

    def find(self, text: str) -> Path | None:
        written = PurePosixPath(text.replace("\\", "/"))
        folders, found = written.parent.parts, list[Path]()
        for depth in range(len(folders) + 1):
            if len(found := self._by_end.get((written.name, *folders[len(folders) - depth :]), [])) < 2:
                break
        return found[0] if len(found) == 1 else None

    def evidence(self, rows: Sequence[Sequence[str]], column: int) -> tuple[int, int, bool]:
        """That `column` names the images: whole names, any names, and a heading, which an index lacks."""
        cells = [row[column] for row in rows if len(row) > max(column, 1)]
        found = {image: cell for cell in cells if (image := self.find(cell))}
        whole = sum(cell.endswith(image.name) for image, cell in found.items())
        return whole, len(found), bool(cells and cells[0])


def _is_header(row: Sequence[str], first: Sequence[str], name_column: int) -> bool:
    """Rows above the first image may also be a title, or name images that are missing."""
    if len(row) != len(first) or sum(map(bool, row)) < 2 or any(cell.isdecimal() for cell in row):
        return False
    return not PurePosixPath(row[name_column]).suffix


def _labelled_by(headings: Sequence[str], columns: Sequence[int]) -> list[int]:
    """Those of `columns` whose headings say that they hold the labels."""
    plain = {index: re.sub(r"[\W_]", "", headings[index].lower()) for index in columns}
    tiers = ([index for index in columns if words.fullmatch(plain[index])] for words in (_TRUTH, _LABEL))
    return next(filter(None, tiers), [])


def _label_column(
    path: Path, headings: Sequence[str], rows: Sequence[Sequence[str]], name_column: int, chosen: str | None
) -> int:
    columns = range(len(rows[0]))
    names = [headings[index] if headings else str(index + 1) for index in columns]
    if chosen:
        others = [index for index in columns if chosen.lower() in (names[index].lower(), str(index + 1))]
    else:
        filled = [index for index in columns if names[index] and any(_cell(row, index) for row in rows)]
        others = [index for index in filled if index != name_column]
        if not others:
            raise InputError(f"{path} names the images, but has no column of labels. Add one.")
        if headings:
            guesses = [index for index in others if re.search("pred|guess|output", names[index].lower())]
            others = _labelled_by(names, others) or ([] if guesses else others)
        elif len(others) > 1:  # A WordNet id may stand beside the numbers of a box.
            others = [index for index in others if re.fullmatch(r"n\d{8}", rows[0][index])] or others
    if len(others) != 1:
        choices = ", ".join(names[index] for index in columns if index != name_column and names[index])
        raise InputError(
            f"It is not clear which column of {path} has the labels. "
            f"Add :label_column=COLUMN to the dataset's path, with one of: {choices}."
        )
    return others[0]
