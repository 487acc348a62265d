"""Finding a folder's splits, and each split's images by class."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.results import ResultWarning
from robustbench_nas.core.warning_codes import Code
from robustbench_nas.data.reading import label_files
from robustbench_nas.data.reading.class_names import whole_number
from robustbench_nas.data.reading.image_names import ALL_SPLIT_NAMES, SPLIT_NAMES, ImageNames
from robustbench_nas.data.reading.label_files import (
    WORDNET_ID,
    LabelFile,
    NotLabels,
    Table,
    TextFile,
    read_label_file,
    read_list,
)

_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".ppm",
    ".pgm",
    ".bmp",
    ".tif",
    ".tiff",
    ".webp",
    ".gif",
    ".avif",
)
# Kaggle's ImageNet has its splits here, and its tables beside ILSVRC.
_KAGGLE = ("ILSVRC", "Data", "CLS-LOC")
_MOST_TEXT_FILES = 20
NO_TABLE = "folders"
"""As the value of `label_file`, this says that the subfolders are the classes, whatever tables lie there."""

Classes = dict[str, list[Path]]


@dataclass
class Layout:
    root: Path
    label_file: Path | None
    """The table of labels, or the list of test images, that the user has named."""
    label_column: str | None
    finds_tables: bool = True
    splits: dict[str, Classes] = field(init=False)
    has_label_file: bool = field(init=False, default=False)
    warnings: list[ResultWarning] = field(init=False, default_factory=list)
    unread: str = field(init=False, default="")
    """Why a text file beside the images was not taken for their labels."""
    _is_file_used: bool = field(init=False, default=False)
    _class_folders: list[tuple[Path, Classes]] = field(init=False, default_factory=list)
    _splits_of_rows: dict[tuple[Path, str], str] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        self.splits = self._find_splits()
        if self.label_file and not self._is_file_used:
            raise InputError(
                self.unread or f"{self.label_file} names none of the test images in {self.root}."
            )

    def refuse_other_labels(self, label_of: Mapping[str, int]) -> None:
        """Subfolders may be mere parts of a set whose labels are in a table. `label_of` numbers them."""
        for folder, classes in self._class_folders:
            class_of = {image: name for name, files in classes.items() for image in files}
            names = self._names(folder, list(class_of))
            for file in self._text_files(folder):
                if doubt := _doubt(file, names, class_of, label_of):
                    raise InputError(
                        f"The subfolders of {folder} could be its classes, but {file.name} may label the "
                        f"images otherwise{doubt} Add :label_file={os.path.relpath(file, self.root)} to the "
                        f"dataset's path to use the file, or :label_file={NO_TABLE} to pass over it."
                    )

    def _names(self, folder: Path, images: list[Path]) -> ImageNames:
        return ImageNames(images, folder, [self.root, *([self.label_file.parent] if self.label_file else [])])

    def _find_splits(self) -> dict[str, Classes]:
        """Finds the folder of each split. An unlabelled test/, like ImageNet's, gives way to val/."""
        inner = (self.root.joinpath(*_KAGGLE[start:]) for start in range(len(_KAGGLE)))
        top = next(filter(Path.is_dir, inner), self.root)
        subfolders = {folder.name.lower(): folder for folder in _subfolders(top)}
        splits = {}
        for split, names in SPLIT_NAMES.items():
            # A lone subfolder, such as test/images/, is no sign of labels.
            classes: Classes = {}
            for folder in (subfolders[name] for name in names if name in subfolders):
                if len(classes) < 2 or (self.label_file and not self._is_file_used):
                    was_used, found = self._is_file_used, self._classes(folder, split)
                    classes = found if self._is_file_used != was_used else max(classes, found, key=len)
            if classes:
                splits[split] = classes
        if splits:
            return splits
        # Splits without class folders must not pass for two classes.
        only_splits = bool(subfolders) and subfolders.keys() <= ALL_SPLIT_NAMES
        if (
            only_splits
            or {"train", "test"} <= subfolders.keys()
            or not (classes := self._classes(top, "test"))
        ):
            raise InputError(
                f"{self.root} has no class folders with images. Lay it out as CLASS/IMAGE.png, or as "
                "train/CLASS/IMAGE.png and test/CLASS/IMAGE.png. Or put a labels.csv beside the images, "
                f"with rows such as cat_1.png,3. {self.unread}".rstrip()
            )
        return {"test": classes}

    def _classes(self, folder: Path, split: str) -> Classes:
        """Lists each class's files. Empty folders count, so that a sample keeps the full set's labels."""
        classes = {subfolder.name: image_files(subfolder) for subfolder in _subfolders(folder)}
        filled = sum(map(bool, classes.values()))
        images = image_files(folder) if self.label_file or filled < 2 else []
        names = self._names(folder, images)
        given = TextFile(self.label_file, names) if self.label_file else None
        if given and not given.is_list:
            self._is_file_used = True
            return self._classes_in(read_label_file(given, self.label_column), split)
        listed = read_list(given) if given and split == "test" else None
        if filled > 1:
            # WordNet ids leave no doubt, and ImageNet's tables take long to read.
            self._class_folders += [(folder, classes)] * (not all(map(WORDNET_ID.fullmatch, classes)))
        elif table := self._table(folder, names):
            classes = self._classes_in(table, split)
        elif listed and len(set(listed.label_of.values())) > 1:
            classes = _grouped(listed.label_of)
        elif not filled:
            return {}
        return self._selected(classes, listed) if listed else classes

    def _classes_in(self, table: LabelFile, split: str) -> Classes:
        for name in table.present:
            if self._splits_of_rows.setdefault((table.path, name), split) != split:
                raise InputError(
                    f"In {table.path}, {name!r} could mean a training image or a test image. Write its "
                    "folder too, or give each split a table of its name, such as test.csv, and no label_file."
                )
        self.has_label_file = True
        self._warn_of_absent(table)
        return _grouped(table.label_of)

    def _selected(self, classes: Classes, listed: LabelFile) -> Classes:
        """Keeps only the listed images. Every class stays, so that the listed images keep their labels."""
        self._is_file_used = True
        self._warn_of_absent(listed)
        kept = {name: [file for file in files if file in listed.label_of] for name, files in classes.items()}
        for name, files in kept.items():
            for file in files:
                if (other := listed.label_of[file]) in classes and other not in (name, file.parent.name):
                    raise InputError(f"{listed.path} has {file.name} in {other!r}, but it is in {name!r}.")
        return kept

    def _warn_of_absent(self, file: LabelFile) -> None:
        if file.absent:
            message = (
                f"{file.path.name} has {len(file.absent)} rows whose image is not there, such as "
                f"{file.absent[0]!r}. They were left out."
            )
            self.warnings.append(Code.MISSING_IMAGES(message))

    def _table(self, folder: Path, names: ImageNames) -> LabelFile | None:
        tables, faults = [], []
        for file in self._text_files(folder) if names.images else ():
            try:
                tables.append(read_label_file(TextFile(file, names), self.label_column))
            except NotLabels as error:
                self.unread = self.unread or str(error)
            except InputError as error:
                faults.append(error)
        if faults and not tables:
            raise faults[0]
        if any(table.label_of != tables[0].label_of for table in tables):
            raise InputError(
                f"{' and '.join(table.path.name for table in tables)} give the images of {folder} different "
                "labels. Choose by adding :label_file=FILE to the dataset's path."
            )
        return tables[0] if tables else None

    def _text_files(self, folder: Path) -> list[Path]:
        """Lists possible tables. One may lie beside a split's folder, named for it or for all splits."""
        if not self.finds_tables:
            return []
        files, split, real = _text_files(folder), folder.name.lower(), folder.resolve()
        if split in ALL_SPLIT_NAMES:
            others = [name for name in ALL_SPLIT_NAMES if name not in split]
            beside = _text_files(folder.parent)
            if real.parent.parts[-len(_KAGGLE) :] == _KAGGLE:
                beside += _text_files(real.parents[len(_KAGGLE)])
            files += [
                file
                for file in beside
                if split in file.stem.lower() or not any(name in file.stem.lower() for name in others)
            ]
        return [file for file in files if "submission" not in file.stem.lower()]


def _grouped(label_of: Mapping[Path, str]) -> Classes:
    classes = defaultdict(list)
    for image, label in label_of.items():
        classes[label].append(image)
    return dict(classes)


def _doubt(file: Path, names: ImageNames, class_of: Mapping[Path, str], label_of: Mapping[str, int]) -> str:
    """Says why the file may disagree with the folders, as the end of a sentence, or nothing."""
    try:
        if (text := TextFile(file, names)).is_list:
            return ""
        table = Table(text)
        columns = {table.names[column]: table.cells(column) for column in table.label_columns}
    except InputError as error:
        return f". {error}"
    for heading, cells in columns.items():
        # Captions and ids differ for every image, and a size is often the same for all.
        has_classes = table.is_headed or 1 < len({label for _, label in cells}) < len(cells)
        if has_classes and not all(
            label.lower() == class_of[image].lower()
            or whole_number(label) == label_of.get(class_of[image], -1)
            for image, label in cells
        ):
            return f", in its column {heading}."
    return ""


def image_files(folder: Path) -> list[Path]:
    """Links are followed, unless they lead to a folder that has been seen or to one above."""

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}.")

    files, seen = [], {folder.resolve(), *folder.resolve().parents, *folder.parents}
    for parent, subfolders, names in os.walk(folder, onerror=refuse, followlinks=True):
        kept = []
        for name in sorted(subfolders, key=lambda name: Path(parent, name).is_symlink()):
            if not _is_hidden(name) and (real := Path(parent, name).resolve()) not in seen:
                seen.add(real)
                kept.append(name)
        subfolders[:] = sorted(kept)
        files += [
            Path(parent, name)
            for name in sorted(names)
            if name.lower().endswith(_SUFFIXES) and not _is_hidden(name)
        ]
    return files


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not _is_hidden(path.name))
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}.") from None


def _subfolders(folder: Path) -> list[Path]:
    entries = _entries(folder)
    for path in entries:
        # Without one class's folder, every later class would get a wrong label.
        if not path.suffix and path.is_symlink() and not path.exists():
            raise InputError(f"{path} is a link to {path.readlink()}, which is not there. Mend or remove it.")
    return [path for path in entries if path.is_dir()]


def _text_files(folder: Path) -> list[Path]:
    """It leaves out a kind of which there are many, as when each image has a caption."""
    files = [path for path in _entries(folder) if path.suffix.lower() in label_files.SUFFIXES]
    counts = Counter(path.suffix.lower() for path in files)
    return [path for path in files if counts[path.suffix.lower()] <= _MOST_TEXT_FILES]


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"
