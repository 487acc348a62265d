"""What is known of a user's images: their `DataInfo`, and what may have been misread."""

from dataclasses import dataclass, field

import torch

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.results import ResultWarning
from robustbench_nas.core.warning_codes import Code
from robustbench_nas.data.images import Images

_SAMPLE = 128
_LEAST_STD = 0.01
MOST_CLASSES = 100_000
_DARK = 1 / 15


@dataclass(frozen=True)
class Reading:
    """How a user's files were understood. It matters for a model that was trained elsewhere."""

    warnings: list[ResultWarning] = field(default_factory=list)
    hints: dict[int, str] = field(default_factory=dict)
    """The advice that makes the data fit a model, by that model's number of classes."""
    takes_classes: bool = False
    """Whether the dataset has the option `classes`."""
    is_numbered_by_order: bool = False
    """Whether a class without images shifts the labels of those after it."""
    imagenet_indices: list[int] | None = None
    """The index of each class in ImageNet, if the classes are some of those but are numbered anew."""
    is_imagenet: bool = False
    """Whether it has ImageNet's classes, under ImageNet's numbers."""
    unknown_order: str = ""
    """Why a model that has no names for its classes cannot be evaluated on it, if that is so."""

    def hint(self, model_classes: int, info: DataInfo) -> str:
        if model_classes in self.hints or model_classes <= info.classes or not self.takes_classes:
            return self.hints.get(model_classes, "")
        hint = f"If the data only lacks the last classes, add :classes={model_classes} to its path."
        if self.is_numbered_by_order:
            hint += " If it lacks others, list all of them in a file, and add :class_names=FILE."
        return hint


def hints_for_counting_from_one(lowest: int, highest: int) -> dict[int, str]:
    hint = "The data has no label 0. If its labels count from 1, add :first_label=1 to its path."
    return {highest: hint} if lowest > 0 else {}


def describe(name: str, images: Images, *, classes_found: int, classes: int | None) -> DataInfo:
    """Describes the images from an even sample. `classes` is the user's count, if there is one."""
    if classes and classes < classes_found:
        from_one = " If its labels count from 1, add first_label=1." * bool(images.labels.min() > 0)
        raise InputError(f"{name} has {classes_found} classes, more than classes={classes}.{from_one}")
    if not 2 <= (classes := classes or classes_found) <= MOST_CLASSES:
        raise InputError(
            f"The labels of {name} make {classes} classes; there must be 2 to {MOST_CLASSES:,}, "
            f"numbered from 0. If some classes have no image, give their number, as in {name}:classes=10."
        )
    x = _sample(images)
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


def darkness(images: Images) -> list[ResultWarning]:
    """Warns of images so dark that they were probably scaled twice, or have fewer bits than their files."""
    # The first image is seldom so dark, and then no more of them are decoded.
    if images.batch(torch.arange(1), "cpu").max() >= _DARK or (highest := _sample(images).max()) >= _DARK:
        return []
    message = (
        f"The brightest pixel seen is {highest:.3f}, where white is 1. If the images were divided by too "
        "much, or use only their lower bits, scale them to their full range: ε is a fraction of it."
    )
    return [Code.DARK_IMAGES(message)]


def _sample(images: Images) -> torch.Tensor:
    return images.batch(torch.arange(0, len(images), -(-len(images) // _SAMPLE)), "cpu")
