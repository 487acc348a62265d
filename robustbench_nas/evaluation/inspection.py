"""Clean accuracy, and cheap probes for the properties of a model that mislead attacks."""

from functools import partial

import torch
from torch import Tensor, nn

from robustbench_nas.attacks.ascent import ascend
from robustbench_nas.attacks.gradient import MarginPGD
from robustbench_nas.attacks.gradient_faults import FAULTY_SHARE, gradient_faults
from robustbench_nas.attacks.losses import margin
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.results import Caveat, Outcome
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import derive_seed
from robustbench_nas.data.images import Images
from robustbench_nas.evaluation.batching import BatchSize, image_shape, pools
from robustbench_nas.evaluation.subject import (
    AVERAGED_PASSES,
    VOTING_PASSES,
    Subject,
    examined,
    nan_caveats,
    outputs_differ,
)
from robustbench_nas.runtime.precision import full_precision
from robustbench_nas.runtime.seeding import seeded_globals

_PROBED_IMAGES = 32
_MISLED_SHARE = 0.2  # gradients that are pure noise give 0.5
_BATCH_CHANGE = 1e-3
_UNBOUNDED_SHARE = 0.25
_SATURATED_LEAD = 100  # exp(-104) is zero in float32
_ANY_IMAGE = ThreatModel(norm="linf", eps=1.0)

_RANDOM = Caveat(
    code="random-model",
    message=f"The model's output is random. Attacks saw the mean of {AVERAGED_PASSES} passes, and an "
    f"image counts as correct if most of {VOTING_PASSES} passes are. An attack designed for this model "
    "may do better.",
)
_PROBABILITIES = Caveat(
    code="probabilities",
    message="The model returns probabilities. Attacks saw their logarithm, which hides the gradient where "
    "one rounds to zero. Return logits instead.",
)


def inspect_model(
    model: nn.Module,
    images: Images,
    threat: ThreatModel,
    *,
    seed: int,
    device: torch.device,
    batch_size: int | None = None,
) -> Outcome:
    """Which clean images `model` classifies correctly, with the probes' warnings."""
    with full_precision(device), seeded_globals(derive_seed(seed, "globals"), device):
        shape = image_shape(images)
        batch = BatchSize(batch_size, shape, device)
        with examined(model, images, device, batch) as subject:
            correct: list[bool] = []
            nans = 0
            for rows in pools(len(images), shape):
                right, nan = batch.fit(partial(subject.judge, *_labelled(images, rows, device)))
                correct += right.tolist()
                nans += int(nan.sum())
            caveats = nan_caveats(nans, "clean")
            caveats += [_RANDOM] * subject.is_random + [_PROBABILITIES] * subject.gives_probabilities
            rows = torch.tensor(correct).nonzero()[:_PROBED_IMAGES, 0]
            if len(rows):
                generator = ImageGenerator(derive_seed(seed, "probes"), rows.to(device))
                caveats += batch.fit(
                    partial(_probe, subject, *_labelled(images, rows, device), threat, generator)
                )
    return Outcome(
        attack="clean",
        family="clean",
        images=len(images),
        correct=Outcome.pack(correct),
        warnings=tuple(caveats),
    )


def _labelled(images: Images, rows: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    return images.batch(rows, device), images.labels[rows].to(device)


def _probe(
    subject: Subject, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator, batch_size: int
) -> list[Caveat]:
    """The warnings that a few correctly classified images give."""
    batches = [
        _measure(subject, x[rows], y[rows], threat, generator.fork(rows=rows))
        for rows in torch.arange(len(x), device=x.device).split(batch_size)
    ]
    lead, zero, nan, misled, unbroken = (torch.cat(column) for column in zip(*batches, strict=True))

    def among(flags: Tensor) -> str:
        return f"{int(flags.sum())} of {len(x)} probed images"

    overstated = "Gradient attacks overstate its robustness; go by cascade or square."
    no_gradient = (
        f"PyTorch cannot differentiate the model, so its gradient counts as zero ({subject.gradient_error})."
        if subject.gradient_error
        else f"The model's gradient is zero at {among(zero)}."
    )
    findings = {
        "batch-dependent": (
            not subject.is_random and _depends_on_batch(subject, x[:batch_size]),
            "An image's output depends on the other images in its batch, as with batch norm that keeps no "
            "running statistics. Every figure depends on how the images were batched.",
        ),
        "zero-gradients": (
            zero.sum() > FAULTY_SHARE * len(x),
            f"{no_gradient} {overstated}",
        ),
        "nan-gradients": (
            nan.any(),
            f"The model's gradient is NaN or infinite at {among(nan)}. {overstated}",
        ),
        "misleading-gradients": (
            misled.sum() > max(1, _MISLED_SHARE * len(x)) and not subject.is_random,
            f"At {among(misled)}, going against the gradient does more harm than following it. {overstated}",
        ),
        "saturated-logits": (
            lead.median() > _SATURATED_LEAD and not subject.gives_probabilities,
            f"The top logit leads by a median of {lead.median():.0f}, so the gradient of the cross-entropy "
            "rounds to zero. Attacks that use it overstate robustness; go by cascade or cw.",
        ),
        "robust-at-huge-eps": (
            unbroken.sum() > max(1, _UNBOUNDED_SHARE * len(x)),
            f"{among(unbroken)} stay correct under PGD even when it may replace the whole image. "
            "The model's gradients mislead attacks, or it ignores its input.",
        ),
    }
    return [Caveat(code=code, message=message) for code, (found, message) in findings.items() if found]


@torch.no_grad()
def _depends_on_batch(subject: Subject, x: Tensor) -> bool:
    """It replaces half the batch but keeps its size, so that the same kernels run."""
    half = len(x) // 2
    if not half:
        return False
    first, second = (subject(batch)[:half] for batch in (x, torch.cat([x[:half], 1 - x[half:]])))
    return outputs_differ(first, second, _BATCH_CHANGE)


def _measure(
    subject: Subject, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
) -> tuple[Tensor, ...]:
    """Per image: the true class's lead; a zero, a NaN, a misleading gradient; survival with no bound."""

    def loss(x_adv: Tensor) -> Tensor:
        return margin(subject(x_adv), y)

    zero, nan = gradient_faults(subject, x, y, threat, generator)
    uphill = ascend(loss, x, x, threat, steps=5, step=threat.eps / 5)
    with torch.no_grad():
        lead, misled = -loss(x), loss(threat.project(2 * x - uphill, x)) > loss(uphill)
    unbroken, _ = subject.judge(MarginPGD(steps=10)(subject, x, y, _ANY_IMAGE, generator), y, len(x))
    return lead, zero, nan, misled, unbroken
