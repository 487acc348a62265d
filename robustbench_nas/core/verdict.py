"""What several attacks on one model say together."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import erfc, sqrt
from operator import and_

from robustbench_nas.core.results import AttackFamily, Outcome, ResultWarning
from robustbench_nas.core.warning_codes import Code

GRADIENT_FREE_GAIN = 0.002
"""The fraction of images that only a gradient-free attack may break before that is a warning."""
_SIGNIFICANCE = 0.01


@dataclass(frozen=True)
class _Upset:
    """A family that should not beat the iterative gradient attacks by more than `lead`."""

    family: AttackFamily
    lead: float
    code: Code
    meaning: str


_MASKED = "The model's gradients mislead attacks, so its true robustness may be lower than any figure here."
_UPSETS = (
    _Upset("gradient-free", GRADIENT_FREE_GAIN, Code.GRADIENT_FREE_WINS, f"It uses no gradients. {_MASKED}"),
    _Upset("transfer", 0.01, Code.TRANSFER_WINS, f"Its images were made on another model. {_MASKED}"),
    _Upset("one-step", 0.01, Code.ONE_STEP_WINS, f"It takes a single step. {_MASKED}"),
    _Upset(
        "suite",
        0.10,
        Code.PGD_GAP,
        "Figures from PGD and its kin flatter this model; do not report them alone.",
    ),
)


_UPSET = {Code.GRADIENT_FREE_WINS, Code.TRANSFER_WINS, Code.ONE_STEP_WINS}
_FAULTY_GRADIENTS = {
    Code.ZERO_GRADIENTS,
    Code.NAN_GRADIENTS,
    Code.MISLEADING_GRADIENTS,
    Code.ROBUST_AT_HUGE_EPS,
}
_WEAK = {Code.SHORT_REACH, Code.UNBOUNDED_ATTACK}
_MASKING = _FAULTY_GRADIENTS | {
    Code.GRADIENT_MASKING,
    Code.USELESS_GRADIENTS,
    Code.SATURATED_LOGITS,
    Code.SEEN_THROUGH,
}
_NARROW = 0.02


def worst_case(outcomes: Sequence[Outcome]) -> int:
    """A mask whose bit i is set if image i is correct in every outcome."""
    if len({outcome.images for outcome in outcomes}) != 1:
        raise ValueError("A worst case needs at least one outcome, and all on the same images.")
    return reduce(and_, (outcome.mask for outcome in outcomes))


def worst_case_accuracy(outcomes: Sequence[Outcome]) -> float:
    return worst_case(outcomes).bit_count() / outcomes[0].images


def compare_outcomes(outcomes: Sequence[Outcome]) -> list[ResultWarning]:
    """The warnings that only a comparison of one model's outcomes shows; not the outcomes' own."""
    # An attack that cannot reach the edge of the ball is weak by design, and no yardstick.
    yardsticks = [
        outcome
        for outcome in outcomes
        if outcome.family == "iterative"
        and all(warning.code != Code.SHORT_REACH for warning in outcome.warnings)
    ]
    if not yardsticks or any(outcome.is_bracketed for outcome in outcomes):
        return []
    survivors = worst_case(yardsticks)
    warnings = []
    for upset in _UPSETS:
        family = [outcome for outcome in outcomes if outcome.family == upset.family]
        best = min(family, key=lambda outcome: outcome.accuracy, default=None)
        if best is not None and _clearly_fewer(best, survivors, upset.lead):
            message = (
                f"{best.attack} leaves {best.accuracy:.1%} correct, where the iterative gradient attacks "
                f"together leave {survivors.bit_count() / best.images:.1%}. {upset.meaning}"
            )
            warnings.append(upset.code(message))
    return warnings


def unreliable(outcomes: Sequence[Outcome]) -> list[str]:
    """The codes of the warnings for which one model's worst case says nothing of its robustness."""
    codes = {warning.code for outcome in outcomes for warning in outcome.warnings}
    codes |= {warning.code for warning in compare_outcomes(outcomes)}
    attacks = [outcome for outcome in outcomes if outcome.family != "clean"]
    fatal = {Code.NEAR_CHANCE, Code.MISMATCHED_INPUT, Code.PUBLISHED_ACCURACY}
    # No attack could leave fewer than none, or than are proved.
    if worst_case(outcomes) and not any(outcome.is_bracketed for outcome in outcomes):
        fatal.add(Code.USELESS_GRADIENTS)
        if all(outcome.family != "suite" for outcome in attacks):
            fatal |= _UPSET if Code.SEEN_THROUGH in codes else _UPSET | _FAULTY_GRADIENTS
        if all({warning.code for warning in outcome.warnings} & _WEAK for outcome in attacks):
            fatal |= _WEAK
    return sorted(codes & fatal)


def broken_proof(outcomes: Sequence[Outcome], proved: int) -> ResultWarning | None:
    if not (broken := proved & ~worst_case(outcomes)):
        return None
    return Code.BROKEN_PROOF(
        f"An attack broke image {broken.bit_length() - 1}, which was proved robust, so no proof "
        "of this model holds. Either it does not always take the same steps, or rbnas has a fault."
    )


def beside_proof(outcomes: Sequence[Outcome], proved: int) -> list[Outcome]:
    """If the proof leaves little between itself and the attacks, masked gradients cannot hide much."""
    open_shard = (worst_case(outcomes) & ~proved).bit_count() / outcomes[0].images
    if open_shard > _NARROW or broken_proof(outcomes, proved):
        return list(outcomes)
    kept = [tuple(one for one in outcome.warnings if one.code not in _MASKING) for outcome in outcomes]
    return [
        outcome.model_copy(update={"warnings": warnings, "is_bracketed": True})
        for outcome, warnings in zip(outcomes, kept, strict=True)
    ]


def _clearly_fewer(outcome: Outcome, survivors: int, lead: float) -> bool:
    """Whether `outcome` leaves fewer images than `survivors`, by `lead` and by a one-sided McNemar test."""
    won, lost = (survivors & ~outcome.mask).bit_count(), (outcome.mask & ~survivors).bit_count()
    if won - lost <= lead * outcome.images:
        return False
    return erfc((won - lost - 1) / sqrt(2 * (won + lost))) / 2 < _SIGNIFICANCE
