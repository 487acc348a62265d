"""From a name or a path to a dataset.

A dataset plugin is `factory(data_dir, **options)`. It returns an object with `info`, a `DataInfo`, and
`load(split)`, which gives `Images` or a pair (pixels, labels).
"""

from functools import cache
from pathlib import Path
from typing import Any, Literal, Protocol

import torch

from robustbench_nas.core.component import Component
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError, PluginError
from robustbench_nas.data.images import Images, checked_images
from robustbench_nas.plugins import components

Split = Literal["train", "test"]


class Dataset(Protocol):
    @property
    def info(self) -> DataInfo: ...

    def load(self, split: Split) -> Images: ...


def resolve_dataset(text: str, base: Path = Path()) -> Component:
    return components.resolve("datasets", text)


def open_dataset(component: Component, data_dir: Path | None) -> Dataset:
    folder = (data_dir or Path("~/.cache/rbnas")).expanduser().resolve()
    return _open(component.model_dump_json(), folder)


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
