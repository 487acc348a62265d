"""What several attacks on one model say together."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import erfc, sqrt
from operator import and_

from robustbench_nas.core.caveats import Code
from robustbench_nas.core.results import AttackFamily, Caveat, Outcome

GRADIENT_FREE_GAIN = 0.002
"""The share of images that only a gradient-free attack may break before that is a warning."""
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


def worst_case(outcomes: Sequence[Outcome]) -> int:
    """A mask whose bit i is set if image i is correct in every outcome."""
    if len({outcome.images for outcome in outcomes}) != 1:
        raise ValueError("A worst case needs at least one outcome, and all on the same images.")
    return reduce(and_, (outcome.mask for outcome in outcomes))


def worst_case_accuracy(outcomes: Sequence[Outcome]) -> float:
    return worst_case(outcomes).bit_count() / outcomes[0].images


def compare_outcomes(outcomes: Sequence[Outcome]) -> list[Caveat]:
    """The warnings that only a comparison of one model's outcomes shows; not the outcomes' own."""
    # An attack that cannot reach the edge of the ball is weak by design, and no yardstick.
    yardsticks = [
        outcome
        for outcome in outcomes
        if outcome.family == "iterative"
        and all(caveat.code != Code.SHORT_REACH for caveat in outcome.warnings)
    ]
    if not yardsticks:
        return []
    survivors = worst_case(yardsticks)
    caveats = []
    for upset in _UPSETS:
        family = [outcome for outcome in outcomes if outcome.family == upset.family]
        best = min(family, key=lambda outcome: outcome.accuracy, default=None)
        if best is not None and _clearly_fewer(best, survivors, upset.lead):
            message = (
                f"{best.attack} leaves {best.accuracy:.1%} correct, where the iterative gradient attacks "
                f"together leave {survivors.bit_count() / best.images:.1%}. {upset.meaning}"
            )
            caveats.append(upset.code(message))
    return caveats


def unreliable(outcomes: Sequence[Outcome]) -> list[str]:
    """The codes of the warnings for which one model's worst case says nothing of its robustness."""
    codes = {warning.code for outcome in outcomes for warning in outcome.warnings}
    codes |= {warning.code for warning in compare_outcomes(outcomes)}
    attacks = [outcome for outcome in outcomes if outcome.family != "clean"]
    fatal = {Code.NEAR_CHANCE, Code.MISMATCHED_INPUT}
    if worst_case(outcomes):  # No attack could leave fewer than none.
        fatal.add(Code.USELESS_GRADIENTS)
        if all(outcome.family != "suite" for outcome in attacks):
            fatal |= _UPSET if Code.SEEN_THROUGH in codes else _UPSET | _FAULTY_GRADIENTS
        if all({warning.code for warning in outcome.warnings} & _WEAK for outcome in attacks):
            fatal |= _WEAK
    return sorted(codes & fatal)


def _clearly_fewer(outcome: Outcome, survivors: int, lead: float) -> bool:
    """Whether `outcome` leaves fewer images than `survivors`, by `lead` and by a one-sided McNemar test."""
    won, lost = (survivors & ~outcome.mask).bit_count(), (outcome.mask & ~survivors).bit_count()
    if won - lost <= lead * outcome.images:
        return False
    return erfc((won - lost - 1) / sqrt(2 * (won + lost))) / 2 < _SIGNIFICANCE
