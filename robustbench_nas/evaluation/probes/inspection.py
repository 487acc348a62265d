"""Clean accuracy, and cheap probes for the properties of a model that mislead attacks."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from robustbench_nas.attacks.ascent import ascend, loss_and_gradient
from robustbench_nas.attacks.gradient import MarginPGD
from robustbench_nas.attacks.gradient_faults import FAULTY_FRACTION, faults_of
from robustbench_nas.attacks.losses import margin
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.results import Outcome, ResultWarning
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import derive_seed
from robustbench_nas.core.warning_codes import Code
from robustbench_nas.evaluation.model_under_test import (
    VOTING_PASSES,
    ModelUnderTest,
    Traits,
    nan_warnings,
    noise_of,
)
from robustbench_nas.evaluation.probes.mismatches import mismatch_warnings
from robustbench_nas.evaluation.session import Session

_PROBED_IMAGES, _PROBED_STEPS = 32, 5
_SCREENED_FRACTION = 1 / 16
_MISLED_FRACTION = 0.2  # Gradients that are pure noise give 0.5.
_UNBOUNDED_FRACTION = 0.25
_SATURATED_LEAD = 100  # In float32, exp(-104) is zero.
_STANDARD_ERRORS, _CIFAR_IMAGES, _ROUNDING = 4, 10_000, 0.002
_ANY_IMAGE = ThreatModel(norm="linf", eps=1.0)

_RANDOM = Code.RANDOM_MODEL(
    "The model's output is random. Attacks saw the mean of several passes, and an "
    f"image counts as correct if most of {VOTING_PASSES} passes are. An attack designed for this model "
    "may do better.",
)
_PROBABILITIES = Code.PROBABILITIES(
    "The model returns probabilities. An attack that did not see through them saw their logarithm, "
    "which hides the gradient where one rounds to zero. Return logits instead.",
)
_STATEFUL = Code.STATEFUL_MODEL(
    "The model's answers depend on its earlier queries. It answered each from its first state, as a new copy "
    "of it would."
)
_BATCH_DEPENDENT = Code.BATCH_DEPENDENT(
    "An image's output depends on the other images in its batch, as with batch norm that keeps no "
    "running statistics. Every result depends on how the images were batched.",
)


class _Signs(NamedTuple):
    """What the probes find for each image."""

    lead: Tensor
    """The lead of the true class over the others."""
    zero: Tensor
    nan: Tensor
    misled: Tensor
    unbroken: Tensor
    """Whether it survives an attack that has no bound."""


def inspect_in(session: Session) -> Outcome:
    """Finds which clean images the model classifies correctly, and adds the probes' warnings."""
    clean, traits = session.clean, session.tested.traits
    loaded = [
        warning for module in session.model.modules() for warning in getattr(module, "rbnas_warnings", ())
    ]
    flagged = {
        _RANDOM: traits.is_random,
        _PROBABILITIES: traits.gives_probabilities,
        _BATCH_DEPENDENT: traits.depends_on_batch,
        _STATEFUL: traits.remembers,
    }
    with session.seeded():
        warnings = [
            *dict.fromkeys(loaded),
            *_output_warnings(traits.possible_outputs),
            *mismatch_warnings(session),
            *_published_warnings(session),
            *nan_warnings(int(clean.nan.sum()), "clean"),
            *(warning for warning, found in flagged.items() if found),
            *_probe(session),
        ]
    return Outcome(
        attack="clean",
        family="clean",
        images=len(session.images),
        correct=Outcome.pack(clean.correct.tolist()),
        warnings=tuple(warnings),
        noise=noise_of(clean.chance),
    )


def _published_warnings(session: Session) -> list[ResultWarning]:
    entry = next(
        filter(None, (vars(module).get("rbnas_published") for module in session.model.modules())), None
    )
    if entry is None or session.threat.smoothing:
        return []
    found, published = float(session.clean.correct.double().mean()), entry.clean / 100
    # The images are drawn from the very set of the published result, so with all of them no chance is left.
    variance = published * (1 - published) * max(0, 1 / len(session.images) - 1 / _CIFAR_IMAGES)
    if abs(found - published) <= _STANDARD_ERRORS * variance**0.5 + max(_ROUNDING, 1 / len(session.images)):
        return []
    message = (
        f"RobustBench gives {entry.name} {published:.2%} clean accuracy, but these weights have {found:.2%}."
    )
    return [
        Code.PUBLISHED_ACCURACY(f"{message} They are another model's, or the images are not its test images.")
    ]


def _output_warnings(places: tuple[str, ...]) -> list[ResultWarning]:
    if len(places) < 2:
        return []
    message = (
        f"The model returns several tensors that could be its logits: {', '.join(places)}. The narrowest, "
        f"{places[0]}, was taken. To take another, return it alone or under the key 'logits'."
    )
    return [Code.SEVERAL_OUTPUTS(message)]


def _probe(session: Session) -> list[ResultWarning]:
    """Probes the first correctly classified images.

    On a CPU that could take longer than a short attack. So if their gradients are sound, the probes start
    with a few images, and go on to the rest only if those give cause for doubt.
    """
    rows = session.clean.correct.nonzero()[:_PROBED_IMAGES, 0]
    if not len(rows):
        return []
    fit, traits = session.batch.fit, session.tested.traits
    few = rows[: 1 + int(_SCREENED_FRACTION * len(session.images))]
    may_screen = session.device.type == "cpu" and len(few) < len(rows)
    if may_screen and not fit(partial(_has_faulty_gradients, session, rows[len(few) :])):
        signs = fit(partial(_signs, session, few, 1))
        is_faulty = (signs.zero | signs.nan).any()
        if len(few) > 1 and signs.unbroken.all() and not is_faulty:  # More images would not say more.
            return _warnings(traits, signs)
        if not (torch.stack(signs[1:]).any() or signs.lead.max() > _SATURATED_LEAD):
            return []
    return _warnings(traits, fit(partial(_signs, session, rows, _PROBED_STEPS)))


def _batches(
    session: Session, rows: Tensor, size: int
) -> Iterator[tuple[Tensor, Tensor, ThreatModel, ImageGenerator]]:
    for part in rows.split(size):
        x, y = session.images.batch(part, session.device), session.images.labels[part].to(session.device)
        generator = ImageGenerator(derive_seed(session.seed, "probes"), part.to(x.device))
        yield x, y, session.threat.for_probes, generator


def _has_faulty_gradients(session: Session, rows: Tensor, batch_size: int) -> bool:
    for x, y, _, _ in _batches(session, rows, batch_size):
        gradient = loss_and_gradient(partial(_margin, session.tested, y), x)[1]
        if torch.stack(faults_of([gradient])).any():
            return True
    return False


def _margin(tested: ModelUnderTest, y: Tensor, x: Tensor) -> Tensor:
    return margin(tested(x), y)


def _signs(session: Session, rows: Tensor, steps: int, batch_size: int) -> _Signs:
    tested = ModelUnderTest(session.tested.model, session.tested.traits)
    tested.drops_fooled = tested.may_drop_fooled(session.device)
    batches = [_measure(tested, *batch, steps) for batch in _batches(session, rows, batch_size)]
    return _Signs(*(torch.cat(column) for column in zip(*batches, strict=True)))


def _warnings(traits: Traits, signs: _Signs) -> list[ResultWarning]:
    lead, zero, nan, misled, unbroken = signs

    def among(flags: Tensor) -> str:
        return f"{int(flags.sum())} of {len(lead)} probed images"

    overstated = "Attacks that follow its own gradient overstate its robustness; go by cascade or square."
    no_gradient = (
        f"PyTorch cannot differentiate the model, so its gradient counts as zero ({traits.gradient_error})."
        if traits.gradient_error
        else f"The model's gradient is zero at {among(zero)}."
    )
    findings = {
        Code.ZERO_GRADIENTS: (
            zero.sum() > FAULTY_FRACTION * len(lead),
            f"{no_gradient} {overstated}",
        ),
        Code.NAN_GRADIENTS: (
            nan.any(),
            f"The model's gradient is NaN or infinite at {among(nan)}. {overstated}",
        ),
        Code.MISLEADING_GRADIENTS: (
            misled.sum() > max(1, _MISLED_FRACTION * len(lead)) and not traits.is_random,
            f"At {among(misled)}, going against the gradient does more harm than following it. {overstated}",
        ),
        Code.SATURATED_LOGITS: (
            lead.median() > _SATURATED_LEAD and not traits.gives_probabilities,
            f"The top logit leads by a median of {lead.median():.0f}, so the gradient of the cross-entropy "
            "rounds to zero. Attacks that use it overstate robustness; go by cascade or cw.",
        ),
        Code.ROBUST_AT_HUGE_EPS: (
            unbroken.sum() > max(1, _UNBOUNDED_FRACTION * len(lead)),
            f"{among(unbroken)} stay correct under PGD even when it may replace the whole image. "
            "The model's gradients mislead attacks, or it ignores its input.",
        ),
    }
    return [code(message) for code, (found, message) in findings.items() if found]


def _measure(
    tested: ModelUnderTest, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator, steps: int
) -> _Signs:
    loss, step = partial(_margin, tested, y), threat.eps / steps
    clean_margin, gradient = loss_and_gradient(loss, x)
    zero, nan = faults_of([gradient, loss_and_gradient(loss, threat.sample(x, generator))[1]])
    first = threat.step(x, gradient, step, x)
    uphill = ascend(loss, x, first, threat, steps=steps - 1, step=step)
    with torch.no_grad():
        misled = loss(threat.project(2 * x - uphill, x)) > loss(uphill)
    anywhere = MarginPGD(steps=10)(tested, x, y, _ANY_IMAGE, generator)
    return _Signs(-clean_margin, zero, nan, misled, tested.verdicts(anywhere, y, len(x)).correct)
