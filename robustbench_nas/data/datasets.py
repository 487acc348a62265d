"""From a name or a path to a dataset.

A dataset plugin is `factory(data_dir, **options)`. It returns an object with `info`, a `DataInfo`, and
`load(split)`, which gives `Images` or a pair (pixels, labels).
"""

import os
import re
from functools import cache
from pathlib import Path
from typing import Any, Literal, Protocol

import torch

from robustbench_nas.core.component import Component
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError, PluginError, suggest
from robustbench_nas.core.paths import user_path
from robustbench_nas.data.checking import checked_images
from robustbench_nas.data.images import Images
from robustbench_nas.plugins import components
from robustbench_nas.plugins.registry import available

Split = Literal["train", "test"]
_READ_FROM_A_PATH = {"folder", "npz"}


class Dataset(Protocol):
    @property
    def info(self) -> DataInfo: ...

    def load(self, split: Split) -> Images: ...


def resolve_dataset(text: str, base: Path = Path()) -> Component:
    """A registered name, or the path of an image folder or .npz file. Either may end in `:OPTION=VALUE`."""
    if not isinstance(text, str) or text.partition(":")[0].strip() in available("datasets"):
        component = components.resolve("datasets", text)
        if component.name in _READ_FROM_A_PATH:
            raise InputError(f"Name the {component.name} by its path, such as ./{component.name}.")
        return component
    with_options = re.fullmatch(r"(.+):([^:/]*=[^:]*)", text)
    written, options = with_options.groups() if with_options else (text, "")
    path = user_path(written, base).resolve()
    if not written or not path.exists():
        names = available("datasets").keys() - _READ_FROM_A_PATH
        raise InputError(f"Unknown dataset {written!r}, and there is no {path}. {suggest(written, names)}")
    component = components.resolve("datasets", f"{'folder' if path.is_dir() else 'npz'}:{options}")
    return component.model_copy(update={"path": str(path)})


def open_dataset(component: Component, data_dir: Path | None) -> Dataset:
    folder = user_path(
        component.path or data_dir or os.environ.get("RBNAS_DATA_DIR") or "~/.cache/rbnas"
    ).resolve()
    return _open(component.model_dump_json(), folder)


def load_split(dataset: Dataset, split: Split, limit: int | None) -> Images:
    images = dataset.load(split)
    return images if limit is None or limit >= len(images) else images.subset(torch.arange(limit))


@cache
def _open(component_json: str, data_dir: Path) -> Dataset:
    component = Component.model_validate_json(component_json)
    return _Checked(component.name, components.create("datasets", component, data_dir))


class _Checked:
    """Holds a dataset to its own `info`, and reads each split once."""

    def __init__(self, name: str, source: Any) -> None:
        if not isinstance(getattr(source, "info", None), DataInfo) or not hasattr(source, "load"):
            raise PluginError(f"The dataset {name!r} needs `info`, a DataInfo, and `load(split)`.")
        self.info: DataInfo = source.info
        self._source = source
        self._loaded: dict[Split, Images] = {}

    def load(self, split: Split) -> Images:
        if split not in self._loaded:
            loaded = self._source.load(split)
            try:
                images = loaded if isinstance(loaded, Images) else checked_images(*loaded)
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
