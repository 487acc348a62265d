"""Common corruptions (Hendrycks and Dietterich 2019), in the layouts of CIFAR-10-C and ImageNet-C."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from robustbench_nas.core.component import Component
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.values import digest
from robustbench_nas.data.checking import as_tensor, channels_first, checked_images
from robustbench_nas.data.images import Images
from robustbench_nas.data.reading.class_names import matched
from robustbench_nas.data.reading.folders import ImageFolder

SEVERITIES = 5
_LABELS = "labels.npy"
_INHERITED_OPTIONS = ("labels", "class_names", "first_label", "classes", "background")


class Corruptions:
    """A folder with `KIND.npy` and labels.npy, or with `KIND/SEVERITY/CLASS/IMAGE`, in groups or not."""

    def __init__(self, folder: Path, dataset: Component, info: DataInfo) -> None:
        """The images must fit `dataset`, which they are corrupted versions of."""
        self.folder, self._dataset, self._info = folder, dataset, info
        if not folder.is_dir():
            raise InputError(f"The corruptions are a folder, and there is no folder {folder}.")
        arrays = [file for file in folder.glob("[!.]*.npy") if file.name != _LABELS]
        places = arrays or [
            first.parent for depth in ("*/1", "*/*/1") for first in _severities(folder, depth)
        ]
        self.kinds = {place.stem: place for place in sorted(places, key=lambda place: place.stem)}
        if not places or (arrays and not (folder / _LABELS).exists()):
            raise InputError(
                f"{folder} holds no corruptions. It needs files such as fog.npy with {_LABELS} beside them, "
                "or folders such as fog/1/CLASS to fog/5/CLASS."
            )
        if len(self.kinds) < len(places):
            raise InputError(
                f"{folder} holds one kind of corruption twice. Name the folder of one set alone."
            )

    @property
    def array_files(self) -> list[Path]:
        files = [place for place in self.kinds.values() if place.is_file()]
        return [*files, self.folder / _LABELS] if files else []

    def listing(self) -> str:
        """Hashes the image files' names and sizes. Reading ImageNet-C's millions would take hours."""
        return digest(
            sorted(
                digest([Path(root).relative_to(self.folder).as_posix(), _sizes(root, names)])
                for place in self.kinds.values()
                for root, _, names in os.walk(place, followlinks=True)
            )
        )

    def load(self, kind: str, severity: int, limit: int | None) -> Images:
        """Loads one kind of corruption. `severity` is from 1 to 5."""
        place, info = self.kinds[kind], self._info
        try:
            images = (
                self._from_array(place, severity)
                if place.is_file()
                else self._from_folder(place / str(severity))
            )
            found = tuple(images.batch(torch.arange(1), "cpu").shape[1:])
            if found != (wanted := (info.channels, info.height, info.width)):
                raise InputError(f"its images have the shape {found}, and those of {info.name} {wanted}.")
            if images.labels.max() >= info.classes:
                raise InputError(f"it has more classes than the {info.classes} of {info.name}.")
        except (ValueError, EOFError, FileNotFoundError) as error:
            raise InputError(f"In {place}: {error}") from None
        return images.subset(torch.arange(limit)) if limit and limit < len(images) else images

    def _from_array(self, file: Path, severity: int) -> Images:
        pixels, labels = np.load(file, mmap_mode="r"), np.load(self.folder / _LABELS)
        count, rest = divmod(len(pixels), SEVERITIES)
        if rest or len(labels) not in (count, len(pixels)):
            raise InputError(
                f"{len(pixels):,} images and {len(labels):,} labels are not {SEVERITIES} equal sets."
            )
        rows = slice((severity - 1) * count, severity * count)
        own_labels = labels if len(labels) == count else labels[rows]
        return checked_images(channels_first(as_tensor(pixels[rows], "images")), own_labels.astype(np.int64))

    def _from_folder(self, folder: Path) -> Images:
        if not folder.is_dir():
            raise InputError(f"severity {folder.name} is missing.")
        given = self._dataset.options if self._dataset.name == "folder" else {}
        options: dict[str, Any] = {key: given[key] for key in _INHERITED_OPTIONS if key in given}
        own_rule = {"restricted-imagenet": "restricted", "tiny-imagenet": "sorted"}.get(self._dataset.name)
        options |= {"channels": self._info.channels, **({"labels": own_rule} if own_rule else {})}
        found = ImageFolder(folder, **options)
        images = found.load("test")
        if order := matched(found.info.class_names, self._info.class_names, self._info.name):
            images.labels = torch.tensor(order)[images.labels]
        return images


def _severities(folder: Path, pattern: str) -> list[Path]:
    """Finds the severities' folders. A class may be called 1 too, but then its parent is a severity."""
    return [path for path in folder.glob(pattern) if path.is_dir() and not path.parent.name.isdecimal()]


def _sizes(root: str, names: list[str]) -> list[tuple[str, int]]:
    return [(name, Path(root, name).stat().st_size) for name in sorted(names)]
