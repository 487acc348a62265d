"""A user's model as attacks see it and as verdicts score it."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from math import comb
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.results import ResultWarning
from robustbench_nas.core.warning_codes import Code
from robustbench_nas.data.images import Images
from robustbench_nas.evaluation.batching import BatchSize
from robustbench_nas.evaluation.counting import PassCounter
from robustbench_nas.evaluation.probes.gradient_errors import gradient_error
from robustbench_nas.models.classifier import CannotClassify, Classifier, as_classifier
from robustbench_nas.models.outputs import outputs_differ, refuse_rival_scores
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.runtime.self_check import proven

AVERAGED_PASSES = 8
VOTING_PASSES = 11
_FEWEST_SAMPLED, _MOST_SAMPLED = 2, 16
_SAMPLED_FRACTION = 1 / 16
_RANDOM_PASSES = 6
_RANDOM_CHANGE = 1e-4  # Rounding on a GPU stays below this.
_BATCH_CHANGE = 1e-3


@dataclass(frozen=True)
class Traits:
    """What kind of output a model gives."""

    is_random: bool = False
    depends_on_batch: bool = False
    gives_probabilities: bool = False
    gradient_error: str = ""
    classes: int = 0
    has_state: bool = False
    remembers: bool = False
    averaged_passes: int | None = None
    """How many passes of a random model the user wants averaged."""
    possible_outputs: tuple[str, ...] = ()
    """The places in its output that could hold the logits, if none has a column for each class exactly."""

    @property
    def is_plain(self) -> bool:
        """Whether an answer depends on its image alone."""
        return not (self.is_random or self.depends_on_batch or self.has_state)


class Verdicts(NamedTuple):
    correct: Tensor
    """Whether most passes classify the image correctly."""
    nan: Tensor
    """Whether any pass gave NaN."""
    predicted: Tensor
    """For a random model that errs, this is its commonest wrong answer."""
    chance: Tensor
    """How likely the image is to count as correct if it is evaluated again."""


class ModelUnderTest(nn.Module):
    """Returns differentiable logits, averaged over passes if the model is random."""

    def __init__(self, model: nn.Module, traits: Traits) -> None:
        super().__init__()
        self.model, self.traits = model, traits
        self.training = False
        self.is_random = traits.is_random
        self.passes = (traits.averaged_passes or AVERAGED_PASSES) if traits.is_random else 1
        self.may_choose_passes = traits.is_random and not traits.averaged_passes
        self.drops_fooled = self.is_hurried = False
        self.counter: PassCounter | None = None
        self._target: int | None = None

    def train(self, mode: bool = True) -> Self:
        """Attacks and their libraries switch modes, which must not reach the model."""
        return self

    def may_drop_fooled(self, device: torch.device) -> bool:
        """Says whether leaving fooled images out of an attack's batch gains time and changes no verdict."""
        return device.type == "cpu" and not (self.is_random or self.traits.depends_on_batch)

    @contextmanager
    def averaging(self, passes: int) -> Iterator[None]:
        usual, self.passes = self.passes, passes
        try:
            yield
        finally:
            self.passes = usual

    @contextmanager
    def toward(self, target: int) -> Iterator[None]:
        """Gives the model two classes for a while: 1 is `target`, and 0 is the best of the others."""
        self._target = target
        try:
            yield
        finally:
            self._target = None

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad and self.counter:
            x = x.view_as(x)  # Hooks on a view end with this call.
        logits = self.mean_of_passes(x)
        if self.counter:
            self.counter.note(x, logits, self.passes)
        if (target := self._target) is not None:
            others = torch.cat([logits[:, :target], logits[:, target + 1 :]], 1)
            logits = torch.stack([others.amax(1), logits[:, target]], 1)
        if x.requires_grad:
            # If the model has cut its graph, attacks get a zero gradient instead of an error.
            logits = logits + 0 * x.flatten(1)[:, :1]
        return logits

    def mean_of_passes(self, x: Tensor) -> Tensor:
        logits = self.one_pass(x)
        if self.passes > 1:
            logits = sum((self.one_pass(x) for _ in range(self.passes - 1)), logits) / self.passes
        return logits

    def one_pass(self, x: Tensor) -> Tensor:
        output = self.model(x.detach() if self.traits.gradient_error else x)
        output = output.detach() if self.traits.gradient_error else output
        if self.traits.gives_probabilities:
            return output.clamp_min(torch.finfo(output.dtype).tiny).log()
        return output

    @torch.no_grad()
    def verdicts(self, x: Tensor, y: Tensor, batch_size: int, *, attacked: bool = False) -> Verdicts:
        """`attacked` says that the images are an attack's. It matters only where a vote can be a tie."""
        logits = torch.stack(
            [
                torch.cat([self.one_pass(batch) for batch in x.split(batch_size)])
                for _ in range(VOTING_PASSES if self.is_random else 1)
            ]
        )
        nan, answers = logits.isnan().any(2), logits.argmax(2)
        fraction = ((answers == y) & ~nan).float().mean(0)
        if not self.is_random:
            return Verdicts(fraction > 0.5, nan[0], answers[0], fraction)
        wrong_votes = torch.zeros_like(logits[0]).scatter_add(1, answers.T, (answers != y).T.float())
        predicted = torch.where(fraction > 0.5, y, wrong_votes.argmax(1))
        return Verdicts(fraction > 0.5, nan.any(0), predicted, _majority_chance(fraction))


def _majority_chance(fraction: Tensor) -> Tensor:
    """Returns how likely most of the voting passes are to be right, if `fraction` of all passes are."""
    majorities = range(VOTING_PASSES // 2 + 1, VOTING_PASSES + 1)
    terms = [comb(VOTING_PASSES, k) * fraction**k * (1 - fraction) ** (VOTING_PASSES - k) for k in majorities]
    return torch.stack(terms).sum(0).clamp(0, 1)


def noise_of(chances: Tensor) -> float:
    """Returns the standard deviation of an accuracy whose images are correct with these probabilities."""
    return float((chances * (1 - chances)).sum().sqrt()) / len(chances)


@contextmanager
def examined(
    model: nn.Module, images: Images, device: torch.device, batch: BatchSize, largest_batch: int | None = None
) -> Iterator[ModelUnderTest]:
    """Borrow `model`, check that it fits `images` and the device, and find out its traits."""
    x, classes = sample_of(images, device), int(images.labels.max()) + 1
    with ExitStack() as stack:
        try:
            classifier = stack.enter_context(
                as_classifier(
                    model, x[: min(2, batch.size)], classes, (batch.size, len(images)), largest_batch
                )
            )
        except CannotClassify as error:
            raise InputError(
                f"The model cannot take a batch of shape {tuple(x.shape)}: {error}.\n"
                "Check that model and dataset belong together, and that the model returns logits."
            ) from error
        if classifier.learns:
            raise InputError(
                f"The model's weights change whenever it is called ({classifier.learns}, for one), "
                "so each answer depends on all queries before it. Turn its adaptation off, or have every "
                "call adapt a copy."
            )
        refuse_rival_scores(classifier.first_tables)
        stack.enter_context(proven(classifier, x, device))
        yield ModelUnderTest(classifier, batch.fit(lambda size: _traits(classifier, images, x, size)))


def sample_of(images: Images, device: torch.device, fewest: int = _FEWEST_SAMPLED) -> Tensor:
    """Returns the first few images. On a CPU they are few enough to keep the probes' cost small."""
    wanted = _SAMPLED_FRACTION * len(images) if device.type == "cpu" else _MOST_SAMPLED
    count = min(max(fewest, int(wanted)), _MOST_SAMPLED, len(images))
    return images.batch(torch.arange(count), device)


@torch.no_grad()
def _traits(model: Classifier, images: Images, x: Tensor, batch_size: int) -> Traits:
    def outputs(batch: Tensor) -> Tensor:
        return torch.cat([model(part) for part in batch.split(batch_size)])

    with seeded_globals(0, x.device):
        untouched = _next_draws(x.device)
    with seeded_globals(0, x.device):
        first = outputs(x)
        draws = _next_draws(x.device) != untouched
    if model.classes > first.shape[1]:
        raise InputError(
            f"The labels go up to {model.classes - 1}, but the model has only {first.shape[1]} outputs. "
            "Check that model and dataset belong together, and that labels count from 0."
        )
    # A model with a generator of its own fails the test of its batch too, so most models need no more passes.
    passes, varies = first[None], _depends_on_batch(model, x[:batch_size], first)
    if draws or varies or min(len(x), batch_size) == 1:
        many = images.batch(torch.arange(min(len(images), _MOST_SAMPLED)), x.device)
        passes = torch.stack([outputs(many) for _ in range(_RANDOM_PASSES)])
    is_random = outputs_differ(passes[0], passes, _RANDOM_CHANGE)
    numbers = passes[:, passes.isfinite().all(2).all(0)]
    widths = {table.shape[1]: place for place, table in reversed(model.first_tables)}
    return Traits(
        is_random,
        depends_on_batch=varies and not is_random,
        gives_probabilities=bool(
            numbers.numel() and numbers.min() >= 0 and (numbers.sum(2) - 1).abs().max() < 1e-3
        ),
        gradient_error=gradient_error(model, x[:1]),
        classes=first.shape[1],
        has_state=model.first_state is not None,
        remembers=model.remembers,
        possible_outputs=() if model.classes in widths else tuple(reversed(widths.values())),
    )


def _next_draws(device: torch.device) -> tuple[float, ...]:
    return random.random(), np.random.rand(), float(torch.rand(())), float(torch.rand((), device=device))


def _depends_on_batch(model: nn.Module, x: Tensor, outputs: Tensor) -> bool:
    """Tests the model by replacing half the batch. The size stays, so that the same kernels run."""
    half = len(x) // 2
    return half > 0 and outputs_differ(
        outputs[:half], model(torch.cat([x[:half], 1 - x[half:]]))[:half], _BATCH_CHANGE
    )


def nan_warnings(count: int, kind: str) -> list[ResultWarning]:
    message = f"The model returned NaN for {count} of the {kind} images. They count as misclassified."
    return [Code.NAN_LOGITS(message)] if count else []
