"""Which label each class's name stands for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import Literal

from robustbench_nas.core.errors import InputError, suggest
from robustbench_nas.core.results import ResultWarning
from robustbench_nas.core.warning_codes import Code
from robustbench_nas.data.reading.described import MOST_CLASSES
from robustbench_nas.data.reading.label_files import WORDNET_ID, read_lines

Labelling = Literal["auto", "sorted", "natural", "numbers", "imagenet", "restricted"]
_RESTRICTED_NAMES = ("dog", "cat", "frog", "turtle", "bird", "primate", "fish", "crab", "insect")
# The first and last ImageNet index of each.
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


@dataclass(frozen=True)
class ClassLabels:
    rule: Labelling | Literal["listed"]
    label_of: dict[str, int]
    """The label of each name, without the names that the rule has no class for."""
    classes: int
    warnings: list[ResultWarning] = field(default_factory=list)
    unknown_order: str = ""
    """If the classes could be meant in another order, this says so and names the choice."""

    @property
    def names(self) -> dict[int, str]:
        """The name of each label that has one. Numbers are no names."""
        if self.rule == "restricted":
            return dict(enumerate(_RESTRICTED_NAMES))
        label_of = _all_imagenet_indices() if self.rule == "imagenet" else self.label_of
        return {} if self.rule == "numbers" else {label: name for name, label in label_of.items()}


def label_classes(names: Sequence[str], rule: Labelling, first_label: int = 0) -> ClassLabels:
    """Labels the sorted `names`. If they are numbers, `first_label` is the one that stands for class 0."""
    if rule == "auto":
        return _guessed(names)
    if rule == "restricted":
        label_of = {
            name: label
            for name, index in label_classes(names, "imagenet").label_of.items()
            for label, (first, last) in enumerate(_RESTRICTED)
            if first <= index <= last
        }
        return ClassLabels(rule, label_of, len(_RESTRICTED))
    if rule == "imagenet":
        indices = _all_imagenet_indices()
        if unknown := [name for name in names if name not in indices]:
            raise InputError(f"The class {unknown[0]!r} is not the WordNet id of an ImageNet-1k class.")
        return ClassLabels(rule, {name: indices[name] for name in names}, len(indices))
    if rule == "numbers":
        return _numbered(names, first_label)
    in_order = sorted(names, key=_naturally) if rule == "natural" else names
    return ClassLabels(rule, {name: label for label, name in enumerate(in_order)}, len(names))


def whole_number(name: str) -> int | None:
    """Parses a class's number. Spreadsheets, pandas and NumPy write the class 3 as 3,0 or 3.0 or 3e+00."""
    if not re.fullmatch(r"\d{1,40}([.,]\d*)?(e[+-]\d\d?)?", name, re.IGNORECASE):
        return None
    number = Decimal(name.replace(",", "."))
    return int(number) if number == int(number) else None


def _numbered(names: Sequence[str], first_label: int) -> ClassLabels:
    name_of: dict[int, str] = {}
    as_text = "If they are names and not numbers, add :labels=sorted to the dataset's path."
    for name in names:
        if (number := whole_number(name)) is None or number < first_label:
            raise InputError(
                f"The labels must be whole numbers from {first_label} up, but one is {name!r}. {as_text}"
            )
        if number - first_label >= MOST_CLASSES:
            raise InputError(f"The label {name} is too large. The limit is {MOST_CLASSES - 1:,}. {as_text}")
        if (other := name_of.setdefault(number - first_label, name)) != name:
            raise InputError(f"The labels {other!r} and {name!r} are one number. Write it one way. {as_text}")
    return ClassLabels("numbers", {name: label for label, name in name_of.items()}, 1 + max(name_of))


def listed_classes(names: Sequence[str], file: Path) -> ClassLabels:
    """Labels the classes by a list. `file` has one class a line, in the order of the model's outputs."""
    listed = [line.strip() for line in read_lines(file)]
    for name in names:
        if listed.count(name) != 1:
            hint = "" if name in listed else f" {suggest(name, listed[:1000])}"
            raise InputError(f"{file} must have the class {name!r} once, alone on its line.{hint}")
    return ClassLabels("listed", {name: listed.index(name) for name in names}, len(listed))


def imagenet_indices(names: Sequence[str]) -> list[int] | None:
    """Returns None unless every name is the WordNet id of an ImageNet-1k class."""
    if not all(map(WORDNET_ID.fullmatch, names)):
        return None
    indices = _all_imagenet_indices()
    return [indices[name] for name in names] if set(names) <= indices.keys() else None


def _guessed(names: Sequence[str]) -> ClassLabels:
    if imagenet_indices(names):
        return label_classes(names, "imagenet")
    if all(map(str.isdecimal, names)):
        for position, name in enumerate(names):
            if int(name) != position:
                from_one = ", or :first_label=1 if the classes count from 1" * (min(map(int, names)) > 0)
                raise InputError(
                    f"The class folder {name!r} could mean label {int(name)}, or label {position} as "
                    "torchvision sorts it. Add :labels=numbers or :labels=sorted to the dataset's "
                    f"path{from_one}."
                )
        return label_classes(names, "numbers")
    labels = label_classes(names, "sorted")
    if len(names) == 1:
        message = (
            f"Every image is in the one class {names[0]!r}, and so got the label 0. If the images have "
            "labels of their own, name their file: add :label_file=FILE to the dataset's path."
        )
        labels.warnings.append(Code.ONE_CLASS(message))
    for position, (name, other) in enumerate(zip(names, sorted(names, key=_naturally), strict=True)):
        if name != other:
            message = (
                f"The order of the classes is ambiguous. Label {position} is {name!r} as torchvision sorts "
                f"them, but a person would put {other!r} there. Say how the model was trained: add "
                ":labels=sorted or :labels=natural to the dataset's path, or :class_names=FILE with one "
                "class on each line."
            )
            return replace(labels, unknown_order=message)
    return labels


def _naturally(name: str) -> list[int | str]:
    """Numbers sort by their value, and capitals like small letters."""
    return [int(part) if part.isdecimal() else part.casefold() for part in re.split(r"(\d+)", name)]


def _all_imagenet_indices() -> dict[str, int]:
    from timm.data import ImageNetInfo  # timm takes seconds to import.

    return {name: index for index, name in enumerate(ImageNetInfo("imagenet-1k").label_names())}


def in_words(name: str) -> str:
    """Returns a class's name as a sentence would have it. A WordNet id of ImageNet gives its first word."""
    return (_wordnet().get(name, name) if WORDNET_ID.fullmatch(name) else name).replace("_", " ")


@cache
def _wordnet() -> dict[str, str]:
    from timm.data import ImageNetInfo

    first_words = {
        name: subset.label_name_to_description(name).partition(",")[0]
        for subset in map(ImageNetInfo, ("imagenet-22k", "imagenet-1k"))
        for name in subset.label_names()
    }
    # Each shares its first word with another class of ImageNet-1k, and equal prompts would tie.
    return first_words | {"n02012849": "crane bird", "n03710721": "tank suit"}


def matched(given: Sequence[str] | None, known: Sequence[str] | None, whose: str) -> list[int] | None:
    """Returns the place of each `given` class among the `known`, or None if they have no name in common."""
    places = {name: place for place, name in enumerate(known or ()) if name}
    if not given or places.keys().isdisjoint(given):
        return None
    if unknown := [name for name in given if name and name not in places]:
        raise InputError(
            f"The class {unknown[0]!r} is not among those of {whose}. Remove or rename its images. "
            f"{suggest(unknown[0], list(places)[:1000])}"
        )
    spare = iter(sorted(set(range(len(known or ()))) - {places[name] for name in given if name}))
    return [places[name] if name else next(spare, 0) for name in given]
