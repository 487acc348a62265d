"""The joint verdict of several attacks on one model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from robustbench_nas.core.errors import BrokenProofError
from robustbench_nas.core.manifest import CERTIFY
from robustbench_nas.core.results import Measured, Outcome, ResultWarning
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.uncertainty import Sample
from robustbench_nas.core.verdict import (
    beside_proof,
    broken_proof,
    compare_outcomes,
    unreliable,
    worst_case,
    worst_case_accuracy,
)
from robustbench_nas.evaluation.evaluator import StepResult
from robustbench_nas.evaluation.measurements.protocol import Finding
from robustbench_nas.evaluation.targets import TARGETED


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
    """The fraction of images that are correct with no attack."""
    robust_accuracy: float
    """The fraction of images that are correct clean and under every attack."""
    attack_accuracy: dict[str, float]
    """The accuracy under each attack alone, by the name that it was given."""
    warnings: list[ResultWarning]
    """The reasons to doubt the results, each with a stable `code` and a `message`."""
    robust: Tensor = field(repr=False)
    """For each image, whether it is correct clean and under every attack."""
    unreliable: list[str] = field(default_factory=list)
    """The codes of any warnings for which `robust_accuracy` says nothing of the model's robustness."""
    certified: Tensor | None = field(default=None, repr=False)
    """For each image, whether it is proved robust. None without `certify`, or if the model has no bounds."""
    certified_accuracy: float | None = None
    """The fraction of images that are proved robust.

    The true robust accuracy lies between this and `robust_accuracy`.
    """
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
    balanced_accuracy: float = field(default=0.0, repr=False)
    """The mean of `per_class`, which no class can win by its size."""
    success_rate: dict[str, float] = field(default_factory=dict, repr=False)
    """The fraction of the correct images of other classes that each targeted attack took to the target."""
    measurements: dict[str, dict[str, float]] = field(default_factory=dict, repr=False)
    """Each measurement's results, by their titles."""
    per_image: dict[str, dict[str, Tensor]] = field(default_factory=dict, repr=False)
    """Each measurement's values for every image, if it has any."""


class AttackRun(NamedTuple):
    name: str
    threat: ThreatModel
    is_targeted: bool
    result: StepResult


def summarise(
    labels: Tensor,
    clean: StepResult,
    runs: Sequence[AttackRun],
    findings: Mapping[tuple[str, ThreatModel], Finding],
) -> Evaluation:
    """Joins one model's results. An image that a targeted attack breaks is not robust either."""
    threats = {run.threat for run in runs} | {threat for _, threat in findings}

    def called(name: str, threat: ThreatModel) -> str:
        return f"{name} ({threat.norm})" if len(threats) > 1 else name

    proofs = {
        threat: one.per_image.get("proved") for (name, threat), one in findings.items() if name == CERTIFY
    }
    for threat, proved in proofs.items():
        if proved is not None:
            clean, runs = _beside_proof(clean, runs, threat, proved, is_alone=len(threats) == 1)
    shown = [proved for proved in proofs.values() if proved is not None]
    certified = torch.stack(shown).all(0) if len(shown) == len(threats) else None
    robust, predictions = torch.tensor(clean.outcome.flags), clean.per_image.get("predicted", labels).clone()
    broken_by = [None if right else "clean" for right in clean.outcome.flags]
    attacked: dict[str, Outcome] = {}
    untargeted: dict[ThreatModel, list[Outcome]] = {}
    for name, threat, is_targeted, (outcome, per_image) in sorted(runs, key=lambda run: run.is_targeted):
        name = called(name, threat) + (TARGETED if is_targeted else "")
        attacked[name] = outcome.model_copy(update={"attack": name})
        if not is_targeted:
            untargeted.setdefault(threat, [clean.outcome]).append(attacked[name])
        correct = torch.tensor(outcome.flags)
        changed = robust & ~correct if is_targeted else robust
        predictions = torch.where(changed, per_image.get("predicted", predictions), predictions)
        broken_by = [
            old or (None if right else name) for old, right in zip(broken_by, outcome.flags, strict=True)
        ]
        robust = robust & correct
    measured = {called(*place): finding for place, finding in findings.items()}
    everything, warnings = [clean.outcome, *attacked.values()], list(clean.outcome.warnings)
    parts: dict[str, Outcome | Measured] = attacked | {name: one.measured for name, one in measured.items()}
    warnings += (
        ResultWarning(code=warning.code, message=f"{name}: {warning.message}")
        for name, part in parts.items()
        for warning in part.warnings
        if warning not in clean.outcome.warnings
    )
    warnings += (warning for outcomes in untargeted.values() for warning in compare_outcomes(outcomes))
    totals, right = labels.bincount(), labels[robust].bincount(minlength=int(labels.max()) + 1)
    per_class = {label: int(right[label]) / total for label, total in enumerate(totals.tolist()) if total}
    return Evaluation(
        clean_accuracy=clean.outcome.accuracy,
        robust_accuracy=worst_case_accuracy(everything),
        attack_accuracy={name: worst_case_accuracy([clean.outcome, one]) for name, one in attacked.items()},
        warnings=warnings,
        robust=robust,
        certified=certified,
        certified_accuracy=None if certified is None else float(certified.double().mean()),
        unreliable=sorted({code for outcomes in untargeted.values() for code in unreliable(outcomes)}),
        interval=Sample(
            [worst_case(everything)], len(labels), max(one.noise for one in everything)
        ).interval(),
        broken_by=broken_by,
        predictions=predictions,
        per_class=per_class,
        balanced_accuracy=fmean(per_class.values()),
        success_rate={
            called(run.name, run.threat): rate
            for run in runs
            if (rate := run.result.outcome.success) is not None
        },
        measurements={name: _flat(one.measured) for name, one in measured.items()},
        per_image={name: one.per_image for name, one in measured.items()},
    )


def _beside_proof(
    clean: StepResult, runs: Sequence[AttackRun], threat: ThreatModel, proved: Tensor, *, is_alone: bool
) -> tuple[StepResult, list[AttackRun]]:
    mask, own = int(Outcome.pack(proved.tolist()), 16), [run for run in runs if run.threat == threat]
    outcomes = [clean.outcome, *(run.result.outcome for run in own)]
    if fault := broken_proof(outcomes, mask):
        raise BrokenProofError(fault.message)
    first, *rest = beside_proof(outcomes, mask)
    changed = iter(rest)
    return clean._replace(outcome=first) if is_alone else clean, [
        run._replace(result=run.result._replace(outcome=next(changed))) if run.threat == threat else run
        for run in runs
    ]


def _flat(measured: Measured) -> dict[str, float]:
    lines = measured.figures.items()
    return {
        f"{line}, {title}" if line else title: value for line, row in lines for title, value in row.items()
    }
