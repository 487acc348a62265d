"""A user's images in an .npz file."""

import logging
import zipfile
import zlib
from pathlib import Path

import numpy as np

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.values import Count
from robustbench_nas.data.checking import as_tensor, channels_first, checked_images
from robustbench_nas.data.described import describe
from robustbench_nas.data.images import Images
from robustbench_nas.data.splits import interleaved

# As Keras and MedMNIST name them. A lone pair is a test set.
_NAMES = {
    "train": (("x_train", "y_train"), ("train_images", "train_labels")),
    "test": (("x_test", "y_test"), ("test_images", "test_labels"), ("x", "y"), ("images", "labels")),
}
log = logging.getLogger("robustbench_nas")


class Npz:
    """Your .npz, named by its path: x_train, y_train, x_test and y_test, or x and y to test alone."""

    def __init__(self, path: Path, *, classes: Count | None = None) -> None:
        self._path = path
        self._splits = _read(path)
        self.info = describe(
            path.name,
            next(iter(self._splits.values())),
            classes_found=1 + max(int(images.labels.max()) for images in self._splits.values()),
            classes=classes,
        )

    def load(self, split: str) -> Images:
        if split not in self._splits:
            raise InputError(f"{self._path} has no images to {split} on. Add x_{split} and y_{split}.")
        images = self._splits[split]
        classes = len(images.labels.unique())
        if 1 < classes == len(images.labels.unique_consecutive()) < len(images):
            log.warning(
                "The %s images of %s are grouped by class. They are taken from each class in turn, "
                "so that the first few stand for all. Per-image results come in that order, not the file's.",
                split,
                self._path.name,
            )
            return images.subset(interleaved(images.labels))
        return images


def _read(path: Path) -> dict[str, Images]:
    splits = {}
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            names = {name.lower(): name for name in archive.files}
            for split, pairs in _NAMES.items():
                if pair := next((pair for pair in pairs if set(pair) <= names.keys()), None):
                    splits[split] = _as_images(*(archive[names[name]] for name in pair))
    except InputError as error:
        raise InputError(f"In {path}: {error}") from None
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"Cannot read {path} ({error}). Save arrays of numbers: numpy.savez(FILE, x=images, y=labels)."
        ) from None
    if not splits:
        raise InputError(
            f"{path} holds {', '.join(names.values()) or 'nothing'}. "
            "It needs x and y, or x_train, y_train, x_test and y_test."
        )
    return splits


def _as_images(pixels: np.ndarray, labels: np.ndarray) -> Images:
    return checked_images(channels_first(as_tensor(pixels, "images")), labels)
