"""A dataset made of the tensors, arrays or torch datasets that a Python call was given."""

from collections.abc import Mapping
from typing import Any

from robustbench_nas.core.errors import InputError
from robustbench_nas.data.checking import images_from
from robustbench_nas.data.images import Images
from robustbench_nas.data.reading.described import describe


def in_memory(value: Any, lone_split: str) -> Any:
    """Makes a dataset of `value`: a dict of "train" and "test" images, or those of `lone_split`."""
    if hasattr(value, "load") or (callable(value) and not hasattr(value, "__len__")):
        return value  # It is a plugin already.
    splits = dict(value) if isinstance(value, Mapping) else {lone_split: value}
    if not splits or not splits.keys() <= {"train", "test"}:
        raise InputError('A dict as the dataset has the keys "train" and "test", each for (images, labels).')
    return Tensors({split: images_from(splits[split]) for split in ("train", "test") if split in splits})


class Tensors:
    def __init__(self, splits: Mapping[str, Images], classes: int = 0) -> None:
        self._splits = splits
        classes = max(classes, *(1 + int(images.labels.max()) for images in splits.values()))
        self.info = describe("tensors", next(iter(splits.values())), classes_found=classes, classes=None)

    def __getstate__(self) -> object:
        """Returns what the object's fingerprint covers. Stage keys have one for each split besides."""
        return self.info.model_dump()

    def load(self, split: str) -> Images:
        if split not in self._splits:
            raise InputError(
                f'There are no images to {split} on. Give the dataset as {{"train": ..., "test": ...}}.'
            )
        return self._splits[split]
