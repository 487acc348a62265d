"""The joint verdict of several attacks on one model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from robustbench_nas.core.results import Caveat, Outcome
from robustbench_nas.core.uncertainty import Sample
from robustbench_nas.core.verdict import compare_outcomes, worst_case, worst_case_accuracy


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` found. Accuracies are fractions.

    >>> result = rb.evaluate(model, images, labels, eps=0.1, attacks=["fgsm", "pgd"])
    >>> result.robust_accuracy <= result.attack_accuracy["pgd"] <= result.clean_accuracy
    True
    >>> survivors = images[result.robust]
    >>> doubts = {warning.code: warning.message for warning in result.warnings}
    >>> set(result.broken_by) <= {"clean", "fgsm", "pgd", None}
    True
    """

    clean_accuracy: float
    robust_accuracy: float
    """The share of images that are correct clean and under every attack."""
    attack_accuracy: dict[str, float]
    """The accuracy under each attack alone, by the name that it was given."""
    warnings: list[Caveat]
    """Reasons to doubt the figures, each with a stable `code` and a `message`."""
    robust: Tensor = field(repr=False)
    """For each image, whether it is correct clean and under every attack."""
    interval: tuple[float, float] = field(default=(0.0, 1.0), repr=False)
    """The 95% interval of `robust_accuracy`. It counts the choice of images, and a random model's noise."""
    broken_by: list[str | None] = field(default_factory=list, repr=False)
    """For each image, the first attack that broke it; "clean" if it needed none, and None if it is robust."""
    predictions: Tensor = field(default_factory=lambda: torch.empty(0), repr=False)
    """For each image, the class that the model gives to its adversarial version."""
    adversarial: Tensor | None = field(default=None, repr=False)
    """The images from the attacks in `broken_by`; for a robust image, the last attack's best try.

    None if they were not kept.
    """
    per_class: dict[int, float] = field(default_factory=dict, repr=False)
    """The robust accuracy of each class that has images."""
    success_rate: dict[str, float] = field(default_factory=dict, repr=False)
    """With targets: of the correct images of other classes, the share that each attack took to the target."""


def summarise(
    clean: Outcome, by_threat: Sequence[Sequence[Outcome]], targeted: Mapping[str, Outcome]
) -> Evaluation:
    """What outcomes alone say. An image that a targeted attack breaks is not robust either."""
    attacked = [*(outcome for outcomes in by_threat for outcome in outcomes), *targeted.values()]
    everything = [clean, *attacked]
    mask = worst_case(everything)
    own = [
        Caveat(code=caveat.code, message=f"{outcome.attack}: {caveat.message}")
        for outcome in attacked
        for caveat in outcome.warnings
    ]
    compared = [caveat for outcomes in by_threat for caveat in compare_outcomes([clean, *outcomes])]
    broken_by: list[str | None] = [None] * clean.images
    for outcome in reversed(everything):
        broken_by = [
            name if right else outcome.attack for name, right in zip(broken_by, outcome.flags, strict=True)
        ]
    return Evaluation(
        clean_accuracy=clean.accuracy,
        robust_accuracy=worst_case_accuracy(everything),
        attack_accuracy={outcome.attack: worst_case_accuracy([clean, outcome]) for outcome in attacked},
        warnings=[*clean.warnings, *own, *compared],
        robust=torch.tensor([name is None for name in broken_by]),
        interval=Sample([mask], clean.images, max(outcome.noise for outcome in everything)).interval(),
        broken_by=broken_by,
        success_rate={name: found.success for name, found in targeted.items() if found.success is not None},
    )


def class_accuracies(correct: Tensor, labels: Tensor) -> dict[int, float]:
    totals = labels.bincount().tolist()
    right = labels[correct].bincount(minlength=len(totals)).tolist()
    return {label: right[label] / total for label, total in enumerate(totals) if total}
