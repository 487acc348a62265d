"""A text file that names a folder's images: a table that labels them, or a list that selects some."""

import csv
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from robustbench_nas.core.csv_rows import csv_rows
from robustbench_nas.core.errors import InputError
from robustbench_nas.data.reading.image_names import ImageNames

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
    """The file cannot be read, or pairs none of the images with a label."""


class TextFile:
    """It is a list, unless a row pairs an image with another cell. Then it is a table."""

    def __init__(self, path: Path, names: ImageNames) -> None:
        self.path, self.names = path, names
        lines = [line for line in read_lines(path) if not line.lstrip().startswith("#")]
        try:
            rows = csv_rows("\n".join(lines))
        except csv.Error as error:
            raise NotLabels(f"{path} cannot be split into rows: {error}.") from None
        # Their labels could pass for the names of numbered images.
        rows = [(number, row) for number, row in rows if not names.is_of_another_split(row)]
        self.rows = [row for _, row in rows]
        self.lines = [line.strip(' \t",;').replace("\\", "/") for line in lines]
        self.is_list = not any(
            sum(map(bool, row)) > 1 and any(map(names.find, row)) and not names.alone(self.lines[number - 1])
            for number, row in rows
        )


@dataclass(frozen=True)
class LabelFile:
    path: Path
    label_of: dict[Path, str]
    """The label of each image that the file names, in the file's order."""
    absent: list[str]
    """The names in the file that no image has."""
    present: list[str]
    """The others, as they are written."""


def read_label_file(file: TextFile, column: str | None) -> LabelFile:
    """Reads a table that labels every image. `column` is the heading, or the number from 1, of the labels."""
    table, path = Table(file), file.path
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
    if unlabelled := [image for image in file.names.images if image not in label_of]:
        raise InputError(
            f"{path} has no label for {len(unlabelled)} of the images, such as {unlabelled[0]}. Label or "
            "remove them. To use only some images, give as label_file a list of their names alone."
        )
    _check_spellings(path, set(label_of.values()))
    return LabelFile(path, label_of, table.absent, table.present)


def read_list(file: TextFile) -> LabelFile | None:
    """None if it names none of the images. A label is the folder before the name."""
    path, label_of, absent, present = file.path, {}, [], []
    for line in file.lines:
        found = file.names.alone(line)
        if len(found) > 1:
            raise InputError(f"In {path}, {line!r} could mean {len(found)} images. Write its folder too.")
        if found:
            label_of[found[0]] = PurePosixPath(line).parent.name
            present.append(line)
        elif line and (label_of or PurePosixPath(line).suffix):  # Any other line is a heading.
            absent.append(line)
    return LabelFile(path, label_of, absent, present) if label_of else None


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

    def __init__(self, file: TextFile) -> None:
        path, names, width = file.path, file.names, max(map(len, file.rows), default=0)
        if file.is_list:
            raise NotLabels(
                f"{path} does not pair images with labels. Give it a row for each image, such as cat_1.png,3."
            )
        rows = [row + [""] * (width - len(row)) for row in file.rows]
        counts = [names.count(row[column] for row in rows) for column in range(width)]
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
        self.present = [row[best[0]] for _, row in self._rows]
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
