"""Finding a folder's splits, and each split's images by class."""

import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from robustbench_nas.core.caveats import Code
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.results import Caveat
from robustbench_nas.data.reading import label_files
from robustbench_nas.data.reading.label_files import LabelFile, NotLabels, read_label_file

SPLIT_NAMES = {"train": ("train", "training"), "test": ("test", "testing", "val", "valid", "validation")}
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
_MOST_TEXT_FILES = 20

Classes = dict[str, list[Path]]


@dataclass
class Layout:
    root: Path
    label_file: Path | None
    label_column: str | None
    splits: dict[str, Classes] = field(init=False)
    has_label_file: bool = field(init=False, default=False)
    warnings: list[Caveat] = field(init=False, default_factory=list)
    unread: str = field(init=False, default="")
    """Why a text file beside the images was not taken for their labels."""

    def __post_init__(self) -> None:
        self.splits = self._find_splits()

    def _find_splits(self) -> dict[str, Classes]:
        """An unlabelled test/, like ImageNet's, gives way to val/."""
        subfolders = {folder.name.lower(): folder for folder in _subfolders(self.root)}
        splits = {}
        for split, names in SPLIT_NAMES.items():
            folders = [subfolders[name] for name in names if name in subfolders]
            # A lone subfolder, such as test/images/, is no sign of labels.
            classes: Classes = {}
            for folder in folders:
                if len(classes) < 2:
                    classes = max(classes, self._classes(folder), key=len)
            if classes:
                splits[split] = classes
        if splits:
            return splits
        # Splits without class folders must not pass for two classes.
        only_splits = bool(subfolders) and subfolders.keys() <= {*SPLIT_NAMES["train"], *SPLIT_NAMES["test"]}
        if only_splits or {"train", "test"} <= subfolders.keys() or not (classes := self._classes(self.root)):
            raise InputError(
                f"{self.root} has no class folders with images. Lay it out as CLASS/IMAGE.png, or as "
                "train/CLASS/IMAGE.png and test/CLASS/IMAGE.png. Or put a labels.csv beside the images, "
                f"with rows such as cat_1.png,3. {self.unread}".rstrip()
            )
        return {"test": classes}

    def _classes(self, folder: Path) -> Classes:
        """Empty folders count as classes, so that a sample keeps the full set's labels."""
        classes = {subfolder.name: image_files(subfolder) for subfolder in _subfolders(folder)}
        filled = [files for files in classes.values() if files]
        if len(filled) > 1 and not self.label_file:
            self._compare_with_tables(folder, classes)
        elif table := self._table(folder, image_files(folder)):
            return self._classes_in(table)
        return classes if filled else {}

    def _classes_in(self, table: LabelFile) -> Classes:
        self.has_label_file = True
        if table.absent:
            message = (
                f"{table.path.name} has {len(table.absent)} rows whose image is not there, such as "
                f"{table.absent[0]!r}. They were left out."
            )
            self.warnings.append(Code.MISSING_IMAGES(message))
        classes = defaultdict(list)
        for image, label in table.label_of.items():
            classes[label].append(image)
        return dict(classes)

    def _table(self, folder: Path, images: list[Path]) -> LabelFile | None:
        tables, faults = [], []
        for file in [self.label_file] if self.label_file else self._text_files(folder):
            try:
                tables += [read_label_file(file, images, self.label_column)] if images else []
            except NotLabels as error:
                self.unread = self.unread or str(error)
            except InputError as error:
                faults.append(error)
        if faults and not tables:
            raise faults[0]
        if self.label_file and folder == self.root and not tables and self.unread:
            raise InputError(self.unread)
        if any(table.label_of != tables[0].label_of for table in tables):
            raise InputError(
                f"{' and '.join(table.path.name for table in tables)} give the images of {folder} different "
                "labels. Choose by adding :label_file=FILE to the dataset's path."
            )
        return tables[0] if tables else None

    def _text_files(self, folder: Path) -> list[Path]:
        """A split's table may lie beside its folder, under the split's name or for all splits."""
        files = _text_files(folder)
        if folder != self.root:
            others = {
                name for names in SPLIT_NAMES.values() for name in names if name not in folder.name.lower()
            }
            files += [
                file
                for file in _text_files(self.root)
                if folder.name.lower() in file.stem.lower()
                or not any(name in file.stem.lower() for name in (*others, "submission"))
            ]
        return files

    def _compare_with_tables(self, folder: Path, classes: Classes) -> None:
        """The subfolders may be mere parts of a set whose labels are in a file."""
        images = [image for files in classes.values() for image in files]
        for file in _text_files(folder):
            with suppress(InputError):
                label_of = read_label_file(file, images, None).label_of
                is_mixed = any(len({label_of[image] for image in files}) > 1 for files in classes.values())
                if is_mixed and len(set(label_of.values())) < len(images):
                    message = (
                        f"The subfolders of {folder} were taken for classes, but {file.name} groups the "
                        "images otherwise. If it has the labels, add "
                        f":label_file={file.relative_to(self.root)} to the dataset's path."
                    )
                    self.warnings.append(Code.LABEL_FILE_IGNORED(message))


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
    """None if there are many, as when each image has a caption."""
    files = [path for path in _entries(folder) if path.suffix.lower() in label_files.SUFFIXES]
    return files if len(files) <= _MOST_TEXT_FILES else []


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"
