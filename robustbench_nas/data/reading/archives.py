"""A user's images as arrays: in an .npz, in .npy files, or in a file of torch.save or safetensors."""

import logging
import pickle
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.paths import user_path
from robustbench_nas.core.results import ResultWarning
from robustbench_nas.core.values import Count, Whole
from robustbench_nas.data.checking import as_tensor, channels_first, checked_images, images_from
from robustbench_nas.data.images import Images, TensorImages
from robustbench_nas.data.reading.described import (
    Reading,
    darkness,
    describe,
    hints_for_counting_from_one,
)
from robustbench_nas.data.reading.pickles import archive_entries, read_saved
from robustbench_nas.data.reading.pixels import (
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
# Images under these names have their labels under those, as in Keras and MedMNIST.
_USUAL_PAIRS = {
    "x_train": "y_train",
    "train_images": "train_labels",
    "x_test": "y_test",
    "test_images": "test_labels",
    "x": "y",
    "images": "labels",
    "image": "label",
}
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
        warnings: list[ResultWarning] = []
        try:
            if bits is None and (deep := [x for x, _ in pairs.values() if _is_deep(x) and x.size]):
                bits, warnings = guess_bits(max(int(pixels.max()) for pixels in deep))
            for split, (pixels, labels) in pairs.items():
                pixels = _plain_pixels(pixels, bits, background)
                images = checked_images(channels_first(as_tensor(pixels, "images")), labels)
                if images.labels.min() < first_label:
                    raise InputError(
                        f"there is a label {images.labels.min()}, below first_label={first_label}."
                    )
                self._splits[split] = TensorImages(images.pixels, images.labels - first_label)
        except InputError as error:
            raise InputError(f"In {path}: {error}") from None
        lowest = min(int(images.labels.min()) for images in self._splits.values())
        highest = max(int(images.labels.max()) for images in self._splits.values())
        first = next(iter(self._splits.values()))
        self.info = describe(path.name, first, classes_found=1 + highest, classes=classes)
        self.reading = Reading(
            warnings or darkness(first), hints_for_counting_from_one(lowest, highest), takes_classes=True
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


def _plain_pixels(pixels: np.ndarray, bits: int | None, background: Background | None) -> np.ndarray:
    """Returns uint8 or floats, without an alpha channel."""
    if bits and pixels.dtype.kind in "iu" and pixels.size:
        pixels = in_unit_range(pixels, bits, "the array")
    if pixels.ndim != 4 or pixels.shape[3] != 4 or min(pixels.shape[1:3]) < _FEWEST_PIXELS_A_SIDE:
        return pixels
    return on_background(pixels, 255 if pixels.dtype == np.uint8 else 1, background, "the array")


def _pairs_at(path: Path, label_file: Path | None) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Returns the images and the labels of each split."""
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
    label_file = label_file or _labels_beside(path, pixels)
    if len(labels := list(_read(label_file).values())) != 1:
        raise InputError(f"{label_file} must hold one array, the labels; it holds {len(labels)}.")
    # A file that is named by itself is a test set, whatever it is called.
    return {"test": (pixels, labels[0])}


def _could_label(labels: np.ndarray, pixels: np.ndarray) -> bool:
    return pixels.ndim >= 3 and labels.ndim in (1, 2) and len(labels) == len(pixels)


def _labels_beside(path: Path, pixels: np.ndarray) -> Path:
    """Returns the file with the usual name for these labels, or else labels.npy if no other file fits."""
    # Other files of images lie there too, and would take long to read.
    small = [file for file in array_files(path.parent) if file.stat().st_size < 16 * len(pixels) + 2**16]
    fitting = []
    for file in small:
        with suppress(InputError):
            fitting += [file] * any(_could_label(labels, pixels) for labels in _read(file).values())
    usual = [file for file in fitting if file.stem.lower() == _USUAL_PAIRS.get(path.stem.lower())]
    if len(usual) == 1 or [file.stem.lower() for file in fitting] == ["labels"]:
        return (usual or fitting)[0]
    names = f" These would fit: {', '.join(file.name for file in fitting)}." if fitting else ""
    raise InputError(
        f"{path} holds images alone. To name the file of their {len(pixels):,} labels, "
        f"add :label_file=FILE to its path.{names}"
    )


def _paired(arrays: Arrays, path: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each split takes the arrays with the usual names, or else the only two whose shapes fit."""
    fitting = [(x, y) for x in arrays for y in arrays if _could_label(arrays[y], arrays[x])]
    pairs = [(x, y) for x, y in fitting if _split_of(x) == _split_of(y) or len(arrays) == 2]
    usual = [(x, y) for x in arrays for y in arrays if _USUAL_PAIRS.get(x.lower()) == y.lower()]
    chosen = {}
    # Validation images serve as the test set only where there is none.
    for split, groups in {"train": ["train"], "test": ["test", "val", ""]}.items():
        choices = (
            [p for p in some if _split_of(p[0]) == group] for some in (usual, pairs) for group in groups
        )
        if found := next(filter(None, choices), None):
            chosen[split] = found
    unclear = [pair for found in chosen.values() if len(found) > 1 for pair in found]
    if unclear or not chosen:
        meant = "; ".join(f"{x} with {y}" for x, y in (unclear or fitting)[:8])
        raise InputError(
            f"{path} holds {', '.join(list(arrays)[:8]).strip(', ') or 'no named array'}, and it is not "
            f"clear which are images and their labels{f' ({meant})' if meant else ''}. Call them x and y, or "
            "x_train, y_train, x_test and y_test."
        )
    return {split: (arrays[x], arrays[y]) for split, ((x, y),) in chosen.items()}


def _split_of(name: str) -> str:
    return next((split for split in ("train", "test", "val") if split in name.lower()), "")


def _read(path: Path) -> dict[str, np.ndarray]:
    """Returns every array of numbers in the file, by name. The suffix says little about the format."""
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
    """Reads the arrays. One of objects, such as names, cannot be read, which matters only if needed."""
    usual = {*_USUAL_PAIRS, *_USUAL_PAIRS.values()}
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
