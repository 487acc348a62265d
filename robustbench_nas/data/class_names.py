"""Which label each class folder stands for."""

import re
from collections.abc import Sequence
from typing import Literal

from robustbench_nas.core.errors import InputError

Labelling = Literal["auto", "sorted", "numbers", "imagenet", "restricted"]
# Dog, cat, frog, turtle, bird, primate, fish, crab and insect: the first and last ImageNet index of each.
_RESTRICTED = (
    (151, 268),
    (281, 285),
    (30, 32),
    (33, 37),
    (80, 100),
    (365, 382),
    (389, 397),
    (118, 121),
    (300, 319),
)


def label_folders(names: Sequence[str], labelling: Labelling) -> tuple[dict[str, int], int]:
    """The label of each of the sorted `names` that has one, and how many classes there are."""
    if labelling == "restricted":
        return {
            name: label
            for name, index in label_folders(names, "imagenet")[0].items()
            for label, (first, last) in enumerate(_RESTRICTED)
            if first <= index <= last
        }, len(_RESTRICTED)
    if labelling == "auto":
        labelling = _guess(names)
    if labelling == "imagenet":
        indices = _imagenet_indices()
        if unknown := [name for name in names if name not in indices]:
            raise InputError(f"The folder {unknown[0]!r} is not the WordNet id of an ImageNet-1k class.")
        return {name: indices[name] for name in names}, len(indices)
    if labelling == "numbers":
        if not all(map(str.isdecimal, names)):
            raise InputError("With labels=numbers, each class folder's name must be its label, such as 7.")
        return {name: int(name) for name in names}, 1 + max(map(int, names))
    return {name: label for label, name in enumerate(names)}, len(names)


def _guess(names: Sequence[str]) -> Labelling:
    if all(re.fullmatch(r"n\d{8}", name) for name in names) and set(names) <= _imagenet_indices().keys():
        return "imagenet"
    if all(map(str.isdecimal, names)):
        for position, name in enumerate(names):
            if int(name) != position:
                raise InputError(
                    f"The class folder {name!r} could mean label {int(name)}, or label {position} as "
                    "torchvision sorts it. Add :labels=numbers or :labels=sorted to the dataset's path."
                )
    return "sorted"


def _imagenet_indices() -> dict[str, int]:
    from timm.data import ImageNetInfo  # timm takes seconds to import

    return {name: index for index, name in enumerate(ImageNetInfo("imagenet-1k").label_names())}
