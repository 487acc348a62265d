"""From a name or a path to a dataset.

A dataset plugin is `factory(data_dir, **options)`. It returns an object with `info`, a `DataInfo`, and
`load(split)`, which gives `Images`, a pair (pixels, labels), a torch `Dataset` or a `DataLoader`.
"""

import os
import re
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
from torch.utils.data import DataLoader
from torch.utils.data import Dataset as TorchDataset

from robustbench_nas.core.component import Component
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError, PluginError, suggest
from robustbench_nas.core.paths import user_path
from robustbench_nas.data.checking import images_from
from robustbench_nas.data.images import Images
from robustbench_nas.data.reading import archives, label_files
from robustbench_nas.data.reading.described import Reading
from robustbench_nas.data.reading.folder_layout import image_files
from robustbench_nas.plugins import components
from robustbench_nas.plugins.registry import available

Split = Literal["train", "test"]
_READ_FROM_A_PATH = {"folder", "npz"}
_MOST_KEPT = 4
_last_read: dict[tuple[str, Path], "CheckedDataset"] = {}


class Dataset(Protocol):
    """What a dataset plugin gives: a description of its images, and a way to load each split.

    `load` gets "train" or "test". It returns a pair (images, labels), a torch `Dataset` or a `DataLoader`.

    >>> class Mine:
    ...     info = rb.DataInfo(name="mine", channels=1, height=8, width=8, classes=10, mean=[0], std=[1])
    ...     def load(self, split):
    ...         return (images[:30], labels[:30]) if split == "train" else (images[30:], labels[30:])
    >>> rb.create_model("lenet:width=0.1", dataset=Mine())(images).shape
    torch.Size([40, 10])
    """

    @property
    def info(self) -> DataInfo: ...

    def load(self, split: Split) -> Images | tuple[Any, Any] | TorchDataset[Any] | DataLoader[Any]: ...


def resolve_dataset(text: str, base: Path = Path()) -> Component:
    """Resolves a plugin's name, or the path of a user's images. Either may end in `:OPTION=VALUE`."""
    if not isinstance(text, str) or components.names_a_plugin("datasets", text):
        component = components.resolve("datasets", text, base)
        if component.name in _READ_FROM_A_PATH:
            raise InputError(f"Name the {component.name} by its path, such as ./{component.name}.")
        return component
    written, options = text, []
    # Messages advise adding `:OPTION=VALUE`, so a path may end in several.
    while with_options := re.fullmatch(r"(.+):([^:/]*=[^:]*)", written):
        written = with_options[1]
        options.append(with_options[2])
    path = user_path(written, base)
    # Labels lie beside a link to their images, not beside its target.
    has_neighbours = path.suffix.lower() in (*archives.SUFFIXES, *label_files.SUFFIXES) and path.is_file()
    path = path.parent.resolve() / path.name if has_neighbours else path.resolve()
    if not written or not path.exists():
        names = available("datasets").keys() - _READ_FROM_A_PATH
        raise InputError(f"Unknown dataset {written!r}, and there is no {path}. {suggest(written, names)}")
    component = components.resolve("datasets", f"{_reader_of(path)}:{','.join(options)}")
    return component.model_copy(update={"path": str(path)})


def _reader_of(path: Path) -> str:
    if not path.is_dir():
        return "folder" if path.suffix.lower() in label_files.SUFFIXES else "npz"
    return "npz" if archives.array_files(path) and not image_files(path) else "folder"


def open_dataset(component: Component, data_dir: Path | None, *, afresh: bool = False) -> "CheckedDataset":
    """Returns the dataset as this process last read it.

    Each plan reads it `afresh`, since a notebook outlives changes to its files. The plan's stages then use
    that reading, and check it against the fingerprint in their specs.
    """
    is_at_a_path = component.path and component.name in _READ_FROM_A_PATH
    folder = Path(str(component.path)) if is_at_a_path else data_folder(data_dir)
    dataset = _last_read.pop(key := (component.model_dump_json(), folder), None)
    if afresh or dataset is None:
        dataset = CheckedDataset(component.name, components.create("datasets", component, folder))
    _last_read[key] = dataset
    if len(_last_read) > _MOST_KEPT:
        del _last_read[next(iter(_last_read))]
    return dataset


def data_folder(data_dir: Path | None) -> Path:
    """Returns where datasets that have a name are kept."""
    return user_path(data_dir or os.environ.get("RBNAS_DATA_DIR") or "~/.cache/rbnas").resolve()


def reading_of(dataset: object) -> Reading:
    """Returns how a dataset's files were understood, which is empty but for a user's folder or arrays."""
    reading = getattr(dataset, "reading", None)
    return reading if isinstance(reading, Reading) else Reading()


def load_split(dataset: Dataset, split: Split, limit: int | None) -> Images:
    images = images_from(dataset.load(split))
    return images if limit is None or limit >= len(images) else images.subset(torch.arange(limit))


def any_test_images(dataset: Dataset) -> Images | None:
    """Returns None if there are no test images. A plugin may say so with any error."""
    try:
        return load_split(dataset, "test", None)
    except Exception:
        return None


class CheckedDataset:
    """Holds a dataset to its own `info`, and reads each split once."""

    def __init__(self, name: str, source: Any) -> None:
        if not isinstance(getattr(source, "info", None), DataInfo) or not hasattr(source, "load"):
            raise PluginError(f"The dataset {name!r} needs `info`, a DataInfo, and `load(split)`.")
        self.info: DataInfo = source.info
        self.reading = reading_of(source)
        self.by_fingerprint: dict[str, Images] = {}
        """The images that stages have selected from its splits, and checked."""
        self._source = source
        self._loaded: dict[Split, Images] = {}

    def load(self, split: Split) -> Images:
        if split not in self._loaded:
            loaded = self._source.load(split)
            try:
                images = images_from(loaded)
                self._check(images)
            except InputError as error:
                raise InputError(f"In the {split} split of {self.info.name}: {error}") from None
            self._loaded[split] = images
        return self._loaded[split]

    def _check(self, images: Images) -> None:
        declared = (self.info.channels, self.info.height, self.info.width)
        found = tuple(images.batch(torch.arange(1), "cpu").shape[1:])
        if found != declared:
            raise InputError(f"the images have the shape {found}, not {declared}.")
        if (highest := int(images.labels.max())) >= self.info.classes:
            raise InputError(f"there is a label {highest}, but only {self.info.classes} classes.")
