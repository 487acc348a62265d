"""A user's image folder: CLASS/IMAGE, alone or under train/ and test/ (or val/)."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import torch
from PIL import Image
from pydantic import Field

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.values import Count, Share
from robustbench_nas.data.class_names import Labelling, label_folders
from robustbench_nas.data.described import describe
from robustbench_nas.data.files import Decoder, FileImages, opened
from robustbench_nas.data.images import Images
from robustbench_nas.data.splits import hold_out, interleaved

_SPLIT_FOLDERS = {"train": ("train", "training"), "test": ("test", "testing", "val", "valid", "validation")}
_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".png",
    ".ppm",
    ".pgm",
    ".bmp",
    ".tif",
    ".tiff",
    ".webp",
    ".gif",
    ".jfif",
    ".avif",
)
_HEADERS_READ = 1000
_LARGEST_UNRESIZED = 512
# ImageNet's convention: the shorter side to 256, then the central 224.
_PHOTO_SIDE, _PHOTO_CROP = 224, 0.875

Side = Annotated[Count, Field(le=4096)]
TestShare = Annotated[Share, Field(gt=0, lt=1)]


class ImageFolder:
    """Your image folder, named by its path. Images of unlike sizes are resized and cropped to 224."""

    def __init__(
        self,
        path: Path,
        *,
        size: Side | None = None,
        crop: Annotated[Share, Field(ge=0.1)] | None = None,
        channels: Literal[1, 3] | None = None,
        labels: Labelling = "auto",
        classes: Count | None = None,
        test_share: TestShare | None = None,
    ) -> None:
        self._path = path
        found = _find_splits(path)
        _check_classes_agree(found, path)
        label_of, classes_found = label_folders(sorted(set().union(*found.values())), labels)
        found = {split: _labelled(folders, label_of, path) for split, folders in found.items()}
        every_file = [file for split in found.values() for files in split.values() for file in files]
        decoder = _decoder(every_file, size, crop, channels)
        self._splits = {split: _images(files, label_of, decoder) for split, files in found.items()}
        if test_share:
            self._splits = _divided(self._splits, test_share, path)
        first = next(iter(self._splits.values()))
        self.info = describe(path.name, first, classes_found=classes_found, classes=classes)

    def load(self, split: str) -> Images:
        if split not in self._splits:
            raise InputError(
                f"{self._path} has no images to {split} on. Put class folders under {split}/ in it, "
                "or divide a single set of images with the option test_share."
            )
        return self._splits[split]


def _find_splits(root: Path) -> dict[str, dict[str, list[Path]]]:
    """For each split, each class's files. An unlabelled test/, like ImageNet's, gives way to val/."""
    subfolders = {folder.name.lower(): folder for folder in _subfolders(root)}
    splits = {}
    for split, names in _SPLIT_FOLDERS.items():
        candidates = (_classes(subfolders[name]) for name in names if name in subfolders)
        if classes := next(filter(None, candidates), None):
            splits[split] = classes
    if splits:
        return splits
    # Splits without class folders must not pass for two classes.
    only_splits = subfolders.keys() <= {name for names in _SPLIT_FOLDERS.values() for name in names}
    if only_splits or {"train", "test"} <= subfolders.keys() or not (classes := _classes(root)):
        raise InputError(
            f"{root} has no class folders with images. Lay it out as CLASS/IMAGE.png, "
            "or as train/CLASS/IMAGE.png and test/CLASS/IMAGE.png."
        )
    return {"test": classes}


def _classes(folder: Path) -> dict[str, list[Path]]:
    """Empty folders count as classes, so that a sample keeps the full set's labels."""
    classes = {subfolder.name: _image_files(subfolder) for subfolder in _subfolders(folder)}
    return classes if any(classes.values()) else {}


def _subfolders(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not _is_hidden(path.name) and path.is_dir())
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}.") from None


def _image_files(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}.")

    files = []
    for parent, subfolders, names in os.walk(folder, onerror=refuse):
        subfolders[:] = sorted(name for name in subfolders if not _is_hidden(name))
        files += [
            Path(parent, name)
            for name in sorted(names)
            if name.lower().endswith(_SUFFIXES) and not _is_hidden(name)
        ]
    return files


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _check_classes_agree(found: dict[str, dict[str, list[Path]]], root: Path) -> None:
    if len(found) == 2 and (strangers := sorted(found["test"].keys() - found["train"].keys())):
        raise InputError(
            f"In {root}, the test class {strangers[0]!r} has no folder among the training classes."
        )


def _labelled(classes: dict[str, list[Path]], label_of: dict[str, int], root: Path) -> dict[str, list[Path]]:
    kept = {name: files for name, files in classes.items() if name in label_of}
    if not any(kept.values()):
        raise InputError(f"A split of {root} has no image of Restricted ImageNet's classes.")
    return kept


def _divided(splits: dict[str, Images], test_share: float, root: Path) -> dict[str, Images]:
    if len(splits) > 1:
        raise InputError(f"{root} has training and test images already. Leave test_share out.")
    (images,) = splits.values()
    train, test = hold_out(images, max(1, round(test_share * len(images))), seed=0)
    return {"train": train, "test": test}


def _decoder(files: Sequence[Path], size: int | None, crop: float | None, channels: int | None) -> Decoder:
    sizes, modes = set(), set()
    for file in files[:: -(-len(files) // _HEADERS_READ)]:
        with opened(file) as image:
            sizes.add(image.size)
            modes.add(Image.getmodebase(image.mode))
    channels = channels or (1 if modes == {"L"} else 3)
    width, height = max(sizes)
    alike = len(sizes) == 1
    if alike and not size and max(width, height) <= _LARGEST_UNRESIZED:
        if not crop:
            return Decoder(channels, height, width, None)
        size = min(width, height)
    side = size or _PHOTO_SIDE
    return Decoder(channels, side, side, crop or (1.0 if alike else _PHOTO_CROP))


def _images(classes: dict[str, list[Path]], label_of: dict[str, int], decoder: Decoder) -> Images:
    """Classes take turns, so that the first few images stand for all."""
    paths = [path for files in classes.values() for path in files]
    labels = torch.tensor([label_of[name] for name, files in classes.items() for _ in files])
    return FileImages(paths, labels, decoder).subset(interleaved(labels))
