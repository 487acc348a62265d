"""Working out the `DataInfo` of a user's images."""

import torch

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError
from robustbench_nas.data.images import Images

_SAMPLE = 128
_LEAST_STD = 0.01
_MOST_CLASSES = 100_000


def describe(name: str, images: Images, *, classes_found: int, classes: int | None) -> DataInfo:
    """Mean and std come from an even sample. `classes` is the user's count, if there is one."""
    if classes and classes < classes_found:
        raise InputError(f"{name} has {classes_found} classes, more than classes={classes}.")
    if not 2 <= (classes := classes or classes_found) <= _MOST_CLASSES:
        raise InputError(
            f"The labels of {name} make {classes} classes; there must be 2 to {_MOST_CLASSES:,}, "
            f"numbered from 0. If some classes have no image, give their number, as in {name}:classes=10."
        )
    x = images.batch(torch.arange(0, len(images), -(-len(images) // _SAMPLE)), "cpu")
    std, mean = torch.std_mean(x, (0, 2, 3), correction=0)
    return DataInfo(
        name=name,
        channels=x.shape[1],
        height=x.shape[2],
        width=x.shape[3],
        classes=classes,
        mean=tuple(round(value, 3) for value in mean.tolist()),
        std=tuple(max(_LEAST_STD, round(value, 3)) for value in std.tolist()),
    )
