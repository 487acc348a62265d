"""Signs that a training has failed, as warnings that say what to change."""

from collections.abc import Sequence

from torch import nn

from robustbench_nas.attacks.gradient import reach_caveats
from robustbench_nas.core.results import Caveat, Epoch, ModelResult
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.defenses.protocol import Defense
from robustbench_nas.training.held_out import SMALL_STEPS, HeldOutCheck
from robustbench_nas.training.settings import TrainSettings

ESCAPED, SWITCHED = "training-escaped-attack", "training-switched-mode"
_COLLAPSED, _NEAR_CHANCE, _FOOLED = "training-collapsed", "training-near-chance", "training-check-fooled"
_CURE = "Give the defense mode=train."
ALARMING_GAP = 0.2
"""Two held-out accuracies that should be alike are taken to disagree if they differ by more than this."""
_SECOND_OPINION_IMAGES = 500  # They show such a gap, and thousands would cost as much as a short training.


def short_reach(defense: Defense, threat: ThreatModel) -> list[Caveat]:
    steps, step = getattr(defense, "steps", None), getattr(defense, "step", None)
    if not (isinstance(steps, int) and isinstance(step, float) and reach_caveats(steps, step, threat)):
        return []
    message = (
        f"The training attack's steps ({steps} of {step:g}) add up to less than eps ({threat.eps:g}), "
        "so the network met a weaker attack than eps allows. Raise steps or step."
    )
    return [Caveat(code="training-short-reach", message=message)]


def missing_extra_images(settings: TrainSettings) -> Caveat:
    message = (
        f"{settings.extra_share:.0%} of each batch was meant to be extra images, but no file is named, so "
        "the training has only the dataset's own. Set train.extra_images, or train.extra_share = 0."
    )
    return Caveat(code="training-no-extra-images", message=message)


def collapse(epochs: Sequence[Epoch], kept: int, best: int) -> list[Caveat]:
    """`kept` and `best` are epochs, counted from 1."""
    outcome = f"Epoch {kept}'s weights were kept."
    if kept != best:
        outcome += f' Epoch {best} was the best; to use it, set keep = "best" or judge both epochs.'
    peak = 0.0
    for number, epoch in enumerate(epochs, start=1):
        assert epoch.robust is not None
        if peak - epoch.robust > ALARMING_GAP:
            message = (
                f"Held-out PGD accuracy fell from {peak:.1%} to {epoch.robust:.1%} in epoch {number}: "
                f"it learned to beat its training attack alone. {outcome}"
            )
            return [Caveat(code=_COLLAPSED, message=message)]
        peak = max(peak, epoch.robust)
    return []


def near_chance(kept: Epoch, check: HeldOutCheck) -> list[Caveat]:
    assert kept.clean is not None
    if not check.near_chance(kept.clean):
        return []
    message = (
        f"The kept weights classify only {kept.clean:.1%} of held-out images, which is near chance. "
        "Train for longer, or raise eps_warmup."
    )
    return [Caveat(code=_NEAR_CHANCE, message=message)]


def fooled_check(model: nn.Module, kept: Epoch, check: HeldOutCheck, settings: TrainSettings) -> list[Caveat]:
    """A second opinion on the kept weights, which `model` holds, if only the quick check has seen them."""
    assert kept.robust is not None
    if settings.check == "thorough" or kept.robust <= ALARMING_GAP:
        return []
    check = check.shortened(_SECOND_OPINION_IMAGES)
    quick = check.accuracy(model, pgd_steps=settings.check_steps)
    thorough = check.accuracy(model, pgd_steps=settings.check_steps, small_steps=True)
    if quick - thorough <= ALARMING_GAP:
        return []
    message = (
        f"The kept weights have {quick:.1%} under the held-out check, but {thorough:.1%} under "
        f"{SMALL_STEPS} small steps: the network learned to beat large steps alone. "
        'Set train.check = "thorough" to choose the epoch by both, or train with more and smaller steps.'
    )
    return [Caveat(code=_FOOLED, message=message)]


def escape(
    model: nn.Module, defense: Defense, check: HeldOutCheck, settings: TrainSettings, number: int
) -> Caveat | None:
    """Whether, after epoch `number`, examples made in eval mode have stopped hurting in train mode."""
    # While eps is still rising, the modes differ only because batch norm has yet to see a full attack.
    if getattr(defense, "mode", None) != "eval" or settings.eps_share(number / settings.epochs) < 1:
        return None
    in_eval_mode, in_train_mode = check.accuracy_by_mode(model, pgd_steps=settings.check_steps)
    if in_train_mode - in_eval_mode <= ALARMING_GAP:
        return None
    message = (
        f"After epoch {number}, examples made in eval mode left {in_eval_mode:.1%} in that mode but "
        f"{in_train_mode:.1%} in train mode, so the network trained on examples that hardly hurt it. "
        f"{_CURE}"
    )
    return Caveat(code=ESCAPED, message=message)


def switched(escape: Caveat) -> Caveat:
    message = (
        f"{escape.message.removesuffix(_CURE)}From then on the attack ran in train mode. "
        'Give the defense mode=train to start so, or set train.on_escape = "warn" to keep eval mode.'
    )
    return Caveat(code=SWITCHED, message=message)


def for_another_epoch(result: ModelResult, number: int) -> tuple[Caveat, ...]:
    """A training's warnings as they hold for epoch `number`. Some are about the kept weights alone."""
    if number == result.kept_epoch:
        return result.warnings
    warnings = []
    for warning in result.warnings:
        if warning.code == _COLLAPSED:
            warnings += collapse(result.epochs, number, result.best_epoch or number)
        elif warning.code not in (_NEAR_CHANCE, _FOOLED):
            warnings.append(warning)
    return tuple(warnings)
