"""A text file that names a folder's images: a table that labels them, or a list that selects some."""

import csv
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path, PurePosixPath

from robustbench_nas.core.csv_rows import csv_rows
from robustbench_nas.core.errors import InputError

SUFFIXES = (".csv", ".tsv", ".txt")
WORDNET_ID = re.compile(r"n\d{8}")
_MOST_BYTES = 2**28
# Kaggle's ImageNet has the class and the four edges of each box in one cell.
_BOXES = re.compile(r"(n\d{8}( +\d+){4} *)+")
# These match whole headings, without case or punctuation. Beside the first, a "target" is an attack's.
_TRUTH = re.compile(
    r"(true|truth|groundtruth|gt|actual)(label|class|category)?(id|index|name)?|(label|y)true"
)
_LABEL = re.compile(r"(label|class|category|target)(s|es|id|idx|index|name)?|y")
# Neither a data frame's index, which has no heading, nor labels are the names of images.
_NO_NAMES = re.compile(r"^y?$|label|class|category|target")


class NotLabels(InputError):
    """The file names none of the images, so it is about something else."""


@dataclass(frozen=True)
class LabelFile:
    path: Path
    label_of: dict[Path, str]
    """The label of each image that the file names, in the file's order."""
    absent: list[str]
    """The names in the file that no image has."""


def read_label_file(path: Path, images: Sequence[Path], column: str | None) -> LabelFile:
    """Reads a table that labels every image. `column` is the heading, or the number from 1, of the labels."""
    table = Table(path, images)
    wanted = (column or "").lower()
    named = [index for index, name in table.names.items() if wanted in (name.lower(), str(index + 1))]
    if not table.names:
        raise NotLabels(f"{path} names the images, but has no column of labels. Add one.")
    if len(columns := named if column else table.label_columns) != 1:
        raise InputError(
            f"It is not clear which column of {path} has the labels. Add :label_column=COLUMN to the "
            f"dataset's path, with one of: {', '.join(table.names.values())}."
        )
    label_of: dict[Path, str] = {}
    for image, label in table.cells(columns[0]):
        if label_of.setdefault(image, label) != label:
            raise InputError(f"{path} labels {image.name} both {label_of[image]!r} and {label!r}. Keep one.")
    if unlabelled := [image for image in images if image not in label_of]:
        raise InputError(
            f"{path} has no label for {len(unlabelled)} of the images, such as {unlabelled[0]}. Label or "
            "remove them. To use only some images, give as label_file a list of their names alone."
        )
    _check_spellings(path, set(label_of.values()))
    return LabelFile(path, label_of, table.absent)


def read_list(path: Path, images: Sequence[Path]) -> LabelFile | None:
    """Reads a file whose lines are images' names, if it is one. A label is the folder before the name."""
    names, label_of, absent = _Names(images), {}, []
    for line in (line.strip(' \t",;').replace("\\", "/") for line in read_lines(path)):
        found = [image for image in names.matches(line) if _is_one_cell(line, image)]
        if len(found) > 1:
            raise InputError(f"In {path}, {line!r} could mean {len(found)} images. Write its folder too.")
        if found:
            label_of[found[0]] = PurePosixPath(line).parent.name
        elif line and (label_of or PurePosixPath(line).suffix):  # Any other line is a heading.
            absent.append(line)
    return LabelFile(path, label_of, absent) if label_of else None


def _is_one_cell(line: str, image: Path) -> bool:
    """Says whether every delimiter in `line` belongs to the image's path."""
    pairs = zip(reversed(line.split("/")), chain(reversed(image.parts), repeat("")), strict=False)
    return all(part in (own, image.stem) or not re.search(r"[\t;,| ]", part) for part, own in pairs)


def read_lines(path: Path) -> list[str]:
    """Returns the lines that are not blank."""
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise NotLabels(f"{path} has over {_MOST_BYTES // 2**20} MB, too much for a list of labels.")
        return [line for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    except OSError as error:
        raise NotLabels(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise NotLabels(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


class Table:
    """The column that names the most images is that of the names. Any other may hold the labels."""

    def __init__(self, path: Path, images: Sequence[Path]) -> None:
        lines = [line for line in read_lines(path) if not line.lstrip().startswith("#")]
        try:
            rows = [row for _, row in csv_rows("\n".join(lines))]
        except csv.Error:
            rows = []
        width, names = max(map(len, rows), default=0), _Names(images)
        rows = [row + [""] * (width - len(row)) for row in rows]
        counts = [names.count(row[column] for row in rows) for column in range(width)]
        if width < 2 or max(counts) == (0, 0):
            raise NotLabels(
                f"{path} does not pair images with labels. Give it a row for each image, such as cat_1.png,3."
            )
        best = [column for column in range(width) if counts[column] == max(counts)]
        first = next(index for index, row in enumerate(rows) if names.find(row[best[0]]))
        headings = _headings(rows[:first], best[0])
        body = [row for row in rows[rows.index(headings) + 1 if headings else first :] if row != headings]
        best = [c for c in best if headings and not _NO_NAMES.search(headings[c].lower())] or best[:1]
        if any(names.find(row[c]) != names.find(row[best[0]]) for c in best[1:] for row in body):
            raise InputError(
                f"In {path}, any of the columns {', '.join(headings[c] for c in best)} could name the "
                "images. Keep only the one that does."
            )
        found = [(names.find(row[best[0]]), row) for row in body]
        self._path, self._rows = path, [(image, row) for image, row in found if image]
        self.absent = [
            row[best[0]] for image, row in found if not image and row[best[0]] and sum(map(bool, row)) > 1
        ]
        self.names = {
            column: name
            for column, name in enumerate(headings or map(str, range(1, width + 1)))
            if name and column not in best and any(row[column] for _, row in self._rows)
        }
        """The name of each filled column but the images'."""
        self.is_headed = bool(headings and _labelled_by(headings, list(self.names)))
        """Whether a heading says where the labels are."""
        self.label_columns = self._label_columns(headings)

    def cells(self, column: int) -> list[tuple[Path, str]]:
        return [(image, self._label(image, row[column])) for image, row in self._rows if row[column]]

    def _label_columns(self, headings: Sequence[str]) -> list[int]:
        """Returns the columns that could hold the labels. Beside predictions, a heading must say so."""
        columns, (_, row) = list(self.names), self._rows[0]
        if self.is_headed:
            return _labelled_by(headings, columns)
        if not headings:  # A WordNet id may stand beside the numbers of a box.
            return [column for column in columns if WORDNET_ID.match(row[column])] or columns
        has_predictions = re.search("pred|guess|output", " ".join(self.names.values()).lower())
        return [column for column in columns if not has_predictions or _BOXES.fullmatch(row[column])]

    def _label(self, image: Path, cell: str) -> str:
        if not _BOXES.fullmatch(cell):
            return unicodedata.normalize("NFC", cell)
        if len(classes := sorted(set(WORDNET_ID.findall(cell)))) > 1:
            raise InputError(f"{self._path} has boxes of {' and '.join(classes)} in {image.name}. Keep one.")
        return classes[0]


def _check_spellings(path: Path, labels: set[str]) -> None:
    """Refuses a class with two spellings, which would shift the labels of all that sort after it."""
    seen: dict[str, str] = {}
    for label in sorted(labels):
        plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        # Single letters may well be classes in both cases.
        if len(label) > 1 and seen.setdefault(plain, label) != label:
            raise InputError(f"{path} has both {seen[plain]!r} and {label!r}. Spell each class in one way.")


class _Names:
    """Finds an image by as much of its path as a file gives, with or without its suffix."""

    def __init__(self, images: Sequence[Path]) -> None:
        self._images = images
        self._by_depth: dict[int, dict[tuple[str, ...], list[Path]]] = {}

    def matches(self, text: str) -> Sequence[Path]:
        parts = text.replace("\\", "/").split("/")
        for depth in range(1, len(parts) + 1):
            if len(found := self._ending_in(depth).get(tuple(parts[-depth:]), ())) < 2:
                break
        return found

    def find(self, text: str) -> Path | None:
        return found[0] if len(found := self.matches(text)) == 1 else None

    def count(self, cells: Iterable[str]) -> tuple[int, int]:
        """Counts the images that `cells` name with their suffix, and those that they name at all."""
        found = {image: cell for cell in cells if (image := self.find(cell))}
        return sum(cell.endswith(image.name) for image, cell in found.items()), len(found)

    def _ending_in(self, depth: int) -> dict[tuple[str, ...], list[Path]]:
        if depth not in self._by_depth:
            index = self._by_depth[depth] = defaultdict[tuple[str, ...], list[Path]](list)
            for image in self._images:
                for name in (image.name, image.stem):
                    index[(*image.parts[-depth:-1], name)].append(image)
        return self._by_depth[depth]


def _headings(above: Sequence[list[str]], name_column: int) -> list[str]:
    """Finds the headings. Rows above the first image may also be a title, or name missing images."""
    rows = [
        row
        for row in above
        if sum(map(bool, row)) > 1
        and not any(cell.isdecimal() or WORDNET_ID.match(cell) for cell in row)
        and not PurePosixPath(row[name_column]).suffix
    ]
    # Of a header of several rows, the lowest that speaks of labels is over the right column.
    telling = [row for row in rows if _labelled_by(row, range(len(row)))]
    return telling[-1] if telling else max(rows, key=lambda row: sum(map(bool, row)), default=[])


def _labelled_by(headings: Sequence[str], columns: Sequence[int]) -> list[int]:
    """Returns those of `columns` whose headings say that they hold the labels."""
    plain = {index: re.sub(r"[\W_]", "", headings[index].lower()) for index in columns}
    tiers = ([index for index in columns if words.fullmatch(plain[index])] for words in (_TRUTH, _LABEL))
    return next(filter(None, tiers), [])
