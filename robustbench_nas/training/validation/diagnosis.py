"""Signs that a training has failed, as warnings that say what to change."""

import math
from collections.abc import Collection, Sequence

from robustbench_nas.attacks.gradient import reach_warnings
from robustbench_nas.core.results import Epoch, ModelResult, ResultWarning
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.warning_codes import Code
from robustbench_nas.defenses.protocol import Defense
from robustbench_nas.training.choosing.defaults import is_large
from robustbench_nas.training.loop.history import History
from robustbench_nas.training.validation.amounts import PGD_STEPS
from robustbench_nas.training.validation.review import ALARMING_GAP, Review

_HINT = "Give the defense mode=train."
_HARDLY_HURT = 0.9


def short_reach(defense: Defense, threat: ThreatModel) -> list[ResultWarning]:
    steps, step = getattr(defense, "steps", None), getattr(defense, "step", None)
    if not (isinstance(steps, int) and isinstance(step, float) and reach_warnings(steps, step, threat)):
        return []
    message = (
        f"The training attack's steps ({steps} of {step:g}) add up to less than eps ({threat.eps:g}), "
        "so the network met a weaker attack than eps allows. Raise steps or step."
    )
    return [Code.TRAINING_SHORT_REACH(message)]


def idle_parameters(count: int | None) -> list[ResultWarning]:
    message = (
        f"The loss depends on {count} parameters that nothing trains. To train them, make them attributes of "
        "the defense when it is built. If they are a teacher's, freeze them with requires_grad_(False)."
    )
    return [Code.TRAINING_IDLE_PARAMETERS(message)] if count else []


def leaked_extra_images(count: int) -> ResultWarning:
    message = f"{count} of the extra images are test images. They were left out of the training."
    return Code.TRAINING_LEFT_OUT_IMAGES(message)


def collapse(
    epochs: Sequence[Epoch], kept: int, best: int, at_chance: Collection[int] = ()
) -> list[ResultWarning]:
    """`kept` and `best` are epochs, counted from 1."""
    outcome = f"Epoch {kept}'s weights were kept."
    if kept != best:
        outcome += f' Epoch {best} was the best; to use it, set keep = "best" or evaluate both epochs.'
    peak = 0.0
    for number, epoch in enumerate(epochs, start=1):
        if epoch.robust is None:
            continue
        if peak - epoch.robust > ALARMING_GAP:
            message = (
                f"Catastrophic overfitting: held-out PGD accuracy fell from {peak:.1%} to "
                f"{epoch.robust:.1%} in epoch {number}. It beats its training attack alone. {outcome}"
            )
            return [Code.TRAINING_COLLAPSED(message)]
        if number not in at_chance:  # One answer for all images is robust, and nothing to fall from.
            peak = max(peak, epoch.robust)
    return []


def fall(history: History, held_out: int) -> str | None:
    """Describes a collapse in the last epoch, if it is beyond the noise of so many held-out images."""
    now, peak = history.epochs[-1].robust, history.epochs[history.best - 1].robust
    if not history.adversarial or now is None or peak is None or history.best in history.at_chance:
        return None
    has_fallen = peak - now > max(ALARMING_GAP, 2 / math.sqrt(held_out))
    return f"held-out PGD accuracy had fallen from {peak:.1%} to {now:.1%}" if has_fallen else None


def overfitting(review: Review, threat: ThreatModel, to_beat: float = 0.0) -> str | None:
    """Describes catastrophic overfitting: a strong attack leaves far fewer images than a weak one does.

    Such a gap often closes by itself. Unless it is vast, it passes while the strong result is over `to_beat`.
    """
    # Under a threat that gradients see little of, PGD is far weaker than the cascade on any network.
    if (found := review.robustness) is None or not threat.kind.is_continuous:
        return None
    weak = max(found.own, found.quick)
    # Under a small eps, the gap closes for as long as the weak attack still hurts.
    is_learning = not is_large(threat) and weak < _HARDLY_HURT * review.answers.class_mean
    if is_learning or weak - found.strong <= ALARMING_GAP or found.strong > max(to_beat, weak / 3):
        return None
    return (
        f"the network withstood a weak attack on {weak:.1%} of images, but a strong one on {found.strong:.1%}"
    )


def uselessness(review: Review, threat: ThreatModel, *, was_strengthened: bool) -> str | None:
    """Says why the training failed. Without a stronger attack, catastrophic overfitting only warns."""
    answers, robustness = review
    if answers.is_at_chance:
        return (
            f"The training failed: the model classifies {answers.class_mean:.1%} of each class on average, "
            f"where guessing gives {answers.chance:.1%}. Train for longer, lower train.lr or eps, or check "
            "the labels."
        )
    if (
        was_strengthened
        and robustness
        and robustness.strong < answers.chance
        and (sign := overfitting(review, threat))
    ):
        return (
            f"The training failed by catastrophic overfitting, although its attack was strengthened: {sign}. "
            "Give the defense more steps, or lower eps."
        )
    return None


def of_the_kept_weights(review: Review, threat: ThreatModel, *, is_short: bool) -> list[ResultWarning]:
    answers, found = review
    if answers.class_mean < answers.chance + 0.1 * (1 - answers.chance):
        message = (
            f"The kept weights classify only {answers.class_mean:.1%} of each class on average, which is "
            "near chance. Train for longer, or raise eps_warmup."
        )
        return [Code.TRAINING_NEAR_CHANCE(message)]
    if found and threat.kind.is_continuous and found.quick - found.strong > ALARMING_GAP:
        message = (
            f"Catastrophic overfitting: the kept weights have {found.quick:.1%} under {PGD_STEPS} PGD steps, "
            f"but {found.strong:.1%} under stronger attacks. The network learned to beat large steps alone. "
            'Set train.check = "thorough" to choose the epoch by small steps too, or train with more steps.'
        )
        return [Code.TRAINING_CHECK_FOOLED(message)]
    if not is_short and (sign := overfitting(review, threat)):
        return [Code.TRAINING_CHECK_FOOLED(f"Catastrophic overfitting: {sign}. Train with more steps.")]
    if found and found.strong < answers.chance / 2 and not is_short:
        message = (
            f"The kept weights have {found.strong:.1%} under attack, where guessing gives "
            f"{answers.chance:.1%}. The defense gave no robustness at this eps."
        )
        return [Code.TRAINING_NOT_ROBUST(message)]
    return []


def failed_check(name: str, error: Exception) -> ResultWarning:
    reason = str(error).partition("\n")[0]
    message = f"The training went on without {name}, which failed ({type(error).__name__}: {reason})."
    return Code.TRAINING_UNCHECKED(message)


def mode_gap(number: int, in_eval_mode: float, in_train_mode: float) -> ResultWarning | None:
    """Whether, after epoch `number`, examples made in eval mode have stopped hurting in train mode."""
    if in_train_mode - in_eval_mode <= ALARMING_GAP:
        return None
    message = (
        f"After epoch {number}, examples made in eval mode left {in_eval_mode:.1%} in that mode but "
        f"{in_train_mode:.1%} in train mode, so the network trained on examples that hardly hurt it. "
        f"{_HINT}"
    )
    return Code.TRAINING_ESCAPED_ATTACK(message)


def switched(gap: ResultWarning) -> ResultWarning:
    message = (
        f"{gap.message.removesuffix(_HINT)}From then on the attack ran in train mode. "
        'Give the defense mode=train to start so, or set train.on_escape = "warn" to keep eval mode.'
    )
    return Code.TRAINING_SWITCHED_MODE(message)


def for_another_epoch(result: ModelResult, number: int) -> tuple[ResultWarning, ...]:
    """Returns a training's warnings as they hold for epoch `number`. Some concern only the kept one."""
    if number == result.kept_epoch:
        return result.warnings
    warnings = []
    for warning in result.warnings:
        if warning.code == Code.TRAINING_COLLAPSED:
            warnings += collapse(result.epochs, number, result.best_epoch or number)
        elif warning.code not in (
            Code.TRAINING_NEAR_CHANCE,
            Code.TRAINING_CHECK_FOOLED,
            Code.TRAINING_NOT_ROBUST,
        ):
            warnings.append(warning)
    return tuple(warnings)


def smaller_parts(parts: int) -> ResultWarning:
    return Code.TRAINING_SPLIT_BATCHES(
        f"Memory ran out, so each batch was cut into {parts} parts, and batch norm saw one at a time. "
        f"To train so on any device, set train.batch_parts = {parts}."
    )
