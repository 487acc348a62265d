"""A user's images as arrays: in an .npz, in .npy files, or in a file of torch.save or safetensors."""

import logging
import pickle
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.paths import user_path
from robustbench_nas.core.results import Caveat
from robustbench_nas.core.values import Count, Whole
from robustbench_nas.data.checking import as_tensor, channels_first, checked_images, images_from
from robustbench_nas.data.images import Images, TensorImages
from robustbench_nas.data.reading.described import (
    Reading,
    cures_for_counting_from_one,
    darkness,
    describe,
)
from robustbench_nas.data.reading.folder_layout import SPLIT_NAMES
from robustbench_nas.data.reading.pickles import archive_entries, read_saved
from robustbench_nas.data.reading.pixels import (
    TRANSPARENCY_IGNORED,
    Background,
    BackgroundOption,
    BitsOption,
    guess_bits,
    in_unit_range,
    on_background,
)
from robustbench_nas.data.splits import interleaved

SUFFIXES = (".npy", ".pt", ".pth", ".safetensors")
"""Files with these suffixes may hold one array alone."""
# As Keras and MedMNIST name them. These pairs win over any others in the file.
_USUAL_PAIRS = {
    "train": (("x_train", "y_train"), ("train_images", "train_labels")),
    "test": (("x_test", "y_test"), ("test_images", "test_labels"), ("x", "y"), ("images", "labels")),
}
_LABEL_WORDS = {"y", "ys", "label", "labels", "target", "targets", "class", "classes"}
_FEWEST_PIXELS_A_SIDE = 5
log = logging.getLogger("robustbench_nas")

Arrays = Mapping[str, np.ndarray]


class Npz:
    """Your arrays, named by their path: an .npz, a .pt, or an .npy with its labels beside it."""

    def __init__(
        self,
        path: Path,
        *,
        classes: Count | None = None,
        label_file: str | None = None,
        first_label: Whole = 0,
        bits: BitsOption = None,
        background: BackgroundOption = None,
    ) -> None:
        self._path = path
        pairs = _pairs_at(path, user_path(label_file, path.parent) if label_file else None)
        self._splits: dict[str, Images] = {}
        doubts: list[Caveat] = []
        try:
            if bits is None and (deep := [x for x, _ in pairs.values() if _is_deep(x) and x.size]):
                bits, doubts = guess_bits(max(int(pixels.max()) for pixels in deep))
            for split, (pixels, labels) in pairs.items():
                pixels, lost = _plain_pixels(pixels, bits, background)
                images = checked_images(channels_first(as_tensor(pixels, "images")), labels)
                if images.labels.min() < first_label:
                    raise InputError(
                        f"there is a label {images.labels.min()}, below first_label={first_label}."
                    )
                self._splits[split] = TensorImages(images.pixels, images.labels - first_label)
                doubts += [caveat for caveat in lost if caveat not in doubts]
        except InputError as error:
            raise InputError(f"In {path}: {error}") from None
        lowest = min(int(images.labels.min()) for images in self._splits.values())
        highest = max(int(images.labels.max()) for images in self._splits.values())
        first = next(iter(self._splits.values()))
        self.info = describe(path.name, first, classes_found=1 + highest, classes=classes)
        self.reading = Reading(
            doubts or darkness(first), cures_for_counting_from_one(lowest, highest), takes_classes=True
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


def array_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("[!.]*") if file.suffix.lower() in SUFFIXES)


def _is_deep(pixels: np.ndarray) -> bool:
    return pixels.dtype.kind in "iu" and pixels.dtype.itemsize > 1


def _plain_pixels(
    pixels: np.ndarray, bits: int | None, background: Background | None
) -> tuple[np.ndarray, list[Caveat]]:
    """uint8 or floats, without an alpha channel."""
    if bits and pixels.dtype.kind in "iu" and pixels.size:
        pixels = in_unit_range(pixels, bits, "the array")
    if pixels.ndim != 4 or pixels.shape[3] != 4 or min(pixels.shape[1:3]) < _FEWEST_PIXELS_A_SIDE:
        return pixels, []
    white = 255 if pixels.dtype == np.uint8 else 1
    is_lost = background is None and bool((pixels[..., 3] < white).any())
    return on_background(pixels, white, background), [TRANSPARENCY_IGNORED] * is_lost


def _pairs_at(path: Path, label_file: Path | None) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each split, its images and its labels."""
    if path.is_dir():
        arrays = {
            f"{file.stem}.{name}".strip("."): array
            for file in array_files(path)
            for name, array in _read(file).items()
        }
        return _paired(arrays, path)
    arrays = _read(path)
    if len(arrays) != 1 or (pixels := next(iter(arrays.values()))).ndim < 3:
        return _paired(arrays, path)
    if label_file is None:
        beside = {file.stem: file for file in array_files(path.parent) if _words(file.stem) & _LABEL_WORDS}
        if (name := _labels_for(path.stem, beside)) is None:
            raise InputError(
                f"{path} holds images alone. Put their labels beside it as labels.npy, "
                "or add :label_file=FILE to its path."
            )
        label_file = beside[name]
    if len(labels := list(_read(label_file).values())) != 1:
        raise InputError(f"{label_file} must hold one array, the labels; it holds {len(labels)}.")
    # A file that is named by itself is there to be judged on, whatever it is called.
    return {"test": (pixels, labels[0])}


def _paired(arrays: Arrays, path: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    names = {name.lower(): name for name in arrays}
    splits = {}
    for split, usual in _USUAL_PAIRS.items():
        if pair := next((pair for pair in usual if set(pair) <= names.keys()), None):
            splits[split] = (arrays[names[pair[0]]], arrays[names[pair[1]]])
    if "test" not in splits:
        splits = _paired_by_shape(arrays) | splits
    if not splits:
        raise InputError(
            f"{path} holds {', '.join(list(arrays)[:8]).strip(', ') or 'no named array'}, and it is not "
            "clear which are images and their labels. Call them x and y, or "
            "x_train, y_train, x_test and y_test."
        )
    return {split: splits[split] for split in _USUAL_PAIRS if split in splits}


def _paired_by_shape(arrays: Arrays) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """A split is left out unless just one pair can be it. A pair that names no split is a test set."""
    pairs = {}
    for name, pixels in arrays.items():
        if pixels.ndim >= 3:
            fitting = {key: y for key, y in arrays.items() if y.ndim in (1, 2) and len(y) == len(pixels)}
            named = {key: y for key, y in fitting.items() if _words(key) & _LABEL_WORDS}
            if key := _labels_for(name, named or fitting) or (len(arrays) == 2 and next(iter(fitting), None)):
                pairs[name] = (pixels, fitting[key])
    splits = {}
    for split, words in SPLIT_NAMES.items():
        groups = [[name for name in pairs if word in _words(name)] for word in words]
        if split == "test":
            groups.append([name for name in pairs if _words(name).isdisjoint(SPLIT_NAMES["train"])])
        found = next(filter(None, groups), [])
        if len(found) == 1:
            splits[split] = pairs[found[0]]
    return splits


def _labels_for(images: str, candidates: Mapping[str, Any]) -> str | None:
    """The name that shares most words with that of the images, and says nothing else but "labels"."""
    shared = {}
    for name in candidates:
        # In a saved tuple the labels are called "1", which is a place and not a word.
        words = _words(re.sub(r"(^|\.)1$", "", name)) - _LABEL_WORDS
        if words <= _words(images):
            shared[name] = len(words)
    best = [name for name, count in shared.items() if count == max(shared.values())]
    return best[0] if len(best) == 1 else None


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)}


def _read(path: Path) -> dict[str, np.ndarray]:
    """Every array of numbers in the file, by name. The suffix says little about the format."""
    try:
        with path.open("rb") as file:
            start = file.read(9)
            file.seek(0)
            if start.startswith(np.lib.format.MAGIC_PREFIX):
                return {"": np.load(file, allow_pickle=False)}
            if start.endswith(b"\0\0\0\0{"):
                return dict(_arrays(load_file(path), ""))
            if start.startswith(pickle.PROTO) or "data.pkl" in archive_entries(path):
                return _read_saved(path)
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return _read_npz(archive)
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error, SafetensorError) as error:
        raise InputError(
            f"Cannot read {path} ({error}). Save arrays of numbers: numpy.savez(FILE, x=images, y=labels)."
        ) from None


def _read_npz(archive: np.lib.npyio.NpzFile) -> dict[str, np.ndarray]:
    """An array of objects, such as the classes' names, cannot be read. It matters only if it is needed."""
    usual = {name for pairs in _USUAL_PAIRS.values() for pair in pairs for name in pair}
    arrays = {}
    for name in archive.files:
        try:
            arrays[name] = np.asarray(archive[name])
        except ValueError:
            if name.lower() in usual:
                raise
    return arrays


def _read_saved(path: Path) -> dict[str, np.ndarray]:
    content = read_saved(path)
    if isinstance(content, list) and len(content) > 2:  # It lists an image and a label for each example.
        images = images_from(content)
        assert isinstance(images, TensorImages)
        content = {"x": images.pixels, "y": images.labels}
    return dict(_arrays(content, ""))


def _arrays(content: Any, name: str) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(content, Tensor):
        yield name, (content.float() if content.is_floating_point() else content).detach().numpy()
    elif isinstance(content, list) and content and all(isinstance(item, int) for item in content):
        yield name, np.array(content)
    elif isinstance(content, Mapping | list | tuple):
        for key, value in content.items() if isinstance(content, Mapping) else enumerate(content):
            yield from _arrays(value, f"{name}.{key}".lstrip("."))
