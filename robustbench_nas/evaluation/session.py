"""One model on one set of images, examined once for the clean pass and all attacks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from numbers import Integral

import torch
from torch import Tensor, nn

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.request import Request
from robustbench_nas.core.results import ResultWarning
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import derive_seed
from robustbench_nas.data.images import Images
from robustbench_nas.evaluation.batching import BatchSize, image_shape, pooled
from robustbench_nas.evaluation.bpda.choosing import choose_surrogates, standing_in
from robustbench_nas.evaluation.bpda.stand_in import Surrogates, UsersStandIn, seen_through
from robustbench_nas.evaluation.draft import checked_draft
from robustbench_nas.evaluation.fast_copy import agree, fast_copy
from robustbench_nas.evaluation.model_under_test import ModelUnderTest, Traits, Verdicts, examined, sample_of
from robustbench_nas.evaluation.smoothed import Smoothed
from robustbench_nas.runtime.precision import full_precision, uses_bf16
from robustbench_nas.runtime.seeding import seeded_globals

_WORTH_A_COPY = 300  # Making and checking one costs about as much as a tenth of this many gradient passes.
_COMPARED_IMAGES, _TRIED_IMAGES, _RECHECKED_IMAGES, _MEASURED_IMAGES = 2, 4, 16, 8
MOST_AVERAGED_PASSES = 1000


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """How a model is attacked, whatever the attack and the threat model."""

    seed: int
    device: torch.device
    batch_size: int | None = None
    see_through: bool = True
    stand_in: nn.Module | None = None
    averaged_passes: int | None = None

    @classmethod
    def of(cls, request: Request, device: torch.device, stand_in: nn.Module | None) -> "Conditions":
        return cls(
            seed=int(request.seed),
            device=device,
            batch_size=request.batch_size,
            see_through=request.see_through,
            stand_in=stand_in,
            averaged_passes=request.averaged_passes,
        )

    def __post_init__(self) -> None:
        if self.stand_in is not None and not self.see_through:
            raise InputError(
                "A stand-in is a way to see through the model. Leave it out, or leave see-through on."
            )
        passes = self.averaged_passes
        if passes is not None and not (isinstance(passes, Integral) and 1 <= passes <= MOST_AVERAGED_PASSES):
            raise InputError(f"The averaged passes are from 1 to {MOST_AVERAGED_PASSES:,}, not {passes!r}.")


@dataclass
class Session:
    model: nn.Module
    """The user's model as it was given."""
    tested: ModelUnderTest
    """The same model, which gives every verdict."""
    images: Images
    threat: ThreatModel
    seed: int
    device: torch.device
    batch: BatchSize
    see_through: bool
    stand_in: ModelUnderTest | None

    @contextmanager
    def seeded(self, first_row: int = 0) -> Iterator[None]:
        """Seeds the global random state, so that each part of the work starts alike, whatever ran before."""
        with seeded_globals(derive_seed(self.seed, "globals", *[first_row] * bool(first_row)), self.device):
            yield

    @property
    def classes(self) -> int:
        return self.tested.traits.classes

    def under(self, threat: ThreatModel) -> "Session":
        """Returns the same model and clean verdicts, under another threat model."""
        other = replace(self, threat=threat)
        other.clean = self.clean
        return other

    @cached_property
    def clean(self) -> Verdicts:
        """The verdicts on all clean images, on the CPU."""
        return self.verdicts(self.images)

    def verdicts(self, images: Images) -> Verdicts:
        with self.seeded():
            pools = [
                self.batch.fit(partial(self.tested.verdicts, x, y)) for _, x, y in pooled(images, self.device)
            ]
        return Verdicts(*(torch.cat(column).cpu() for column in zip(*pools, strict=True)))

    def target_for(self, attack: object) -> tuple[ModelUnderTest, list[ResultWarning]]:
        """Returns what `attack` gets as its model, and the warnings that go with that."""
        target, warnings = self._unsmoothed_target_for(attack)
        return _smoothed(target, self.threat, self.seed), warnings

    def _unsmoothed_target_for(self, attack: object) -> tuple[ModelUnderTest, list[ResultWarning]]:
        tested = self.tested
        if getattr(attack, "needs_the_original", False):
            passes = 1 if getattr(attack, "averages_itself", False) else tested.traits.averaged_passes
            return ModelUnderTest(tested.model, replace(tested.traits, averaged_passes=passes)), []
        if self.stand_in:
            traits = Traits(
                is_random=tested.traits.is_random or self.stand_in.is_random,
                averaged_passes=tested.traits.averaged_passes,
            )
            joined = UsersStandIn(*(_single_pass(part) for part in (tested, self.stand_in)))
            return ModelUnderTest(joined, traits), [
                seen_through("the gradients of the stand-in that was given")
            ]
        model = self._fast_model if self._is_long(attack) else tested.model
        return self._seen_through(model), [self._surrogates.warning()] if self._surrogates else []

    def draft_for(self, attack: object) -> ModelUnderTest | None:
        """Returns the model in bf16, if `attack` asks for that and its gradients are the model's own."""
        precision, traits = getattr(attack, "precision", "fp32"), self.tested.traits
        if not (uses_bf16(precision, self.device) and (precision == "bf16" or self._is_long(attack))):
            return None
        is_odd = traits.gives_probabilities or traits.gradient_error or not traits.is_plain
        if is_odd or self.threat.smoothing or self.stand_in or self._surrogates:
            return None
        x = sample_of(self.images, self.device, _TRIED_IMAGES)[:_TRIED_IMAGES]
        attacked = ModelUnderTest(self._fast_model, traits)
        draft = self.batch.fit(lambda size: checked_draft(attacked, x[:size], self.threat.for_probes))
        return None if draft is None else ModelUnderTest(draft, traits)

    def _is_long(self, attack: object) -> bool:
        return getattr(attack, "passes", 0) * len(self.images) >= _WORTH_A_COPY

    @torch.no_grad()
    def drops_its_copy(self, x_adv: Tensor) -> bool:
        """Drops the fast copy if it disagrees with the model at `x_adv`, and says whether it did.

        A model may take another path for attacked images, on which its fast copy is another function.
        """
        twin, model = vars(self).get("_fast_model", self.tested.model), self.tested.model
        x = x_adv[:: -(-len(x_adv) // min(_RECHECKED_IMAGES, self.batch.size))]
        if twin is model or agree(twin(x), model(x), 1e-3):
            return False
        self._fast_model = model
        return True

    def _seen_through(self, model: nn.Module) -> ModelUnderTest:
        return standing_in(ModelUnderTest(model, self.tested.traits), self._surrogates)

    @cached_property
    def _surrogates(self) -> Surrogates:
        if not self.see_through or self.threat.is_empty:
            return Surrogates()
        x = sample_of(self.images, self.device, _TRIED_IMAGES)
        base = ModelUnderTest(self.tested.model, self.tested.traits)
        with self.seeded():
            return self.batch.fit(lambda size: choose_surrogates(base, x[:size], self.threat))

    @cached_property
    def _fast_model(self) -> nn.Module:
        model, traits = self.tested.model, self.tested.traits
        if not traits.is_plain:
            return model
        x = sample_of(self.images, self.device)[:_COMPARED_IMAGES]
        twin = self.batch.fit(lambda size: fast_copy(model, x[:size], self._seen_through))
        return model if twin is None else twin


def _smoothed(tested: ModelUnderTest, threat: ThreatModel, seed: int) -> ModelUnderTest:
    return Smoothed(tested, threat.smoothing, seed) if threat.smoothing else tested


def _single_pass(tested: ModelUnderTest) -> ModelUnderTest:
    return ModelUnderTest(tested.model, replace(tested.traits, is_random=False))


@contextmanager
def opened(
    model: nn.Module, images: Images, threat: ThreatModel, conditions: Conditions
) -> Iterator[Session]:
    """Examines the model, and gives a session with it. The models are borrowed until the block ends."""
    seed, device, stand_in = conditions.seed, conditions.device, conditions.stand_in
    batch = BatchSize(conditions.batch_size, image_shape(images), device)
    with ExitStack() as stack:
        stack.enter_context(full_precision(device))
        stack.enter_context(seeded_globals(derive_seed(seed, "globals"), device))
        examine = partial(
            examined, images=images, device=device, batch=batch, largest_batch=conditions.batch_size
        )
        found = stack.enter_context(examine(model))
        if device.type != "cpu" and conditions.batch_size is None:
            batch.suit(found.model, sample_of(images, device)[: min(batch.size, _MEASURED_IMAGES)])
        tested = ModelUnderTest(
            found.model, replace(found.traits, averaged_passes=conditions.averaged_passes)
        )
        tested = _smoothed(tested, threat, seed)
        given = None if stand_in is None else stack.enter_context(examine(stand_in))
        yield Session(model, tested, images, threat, seed, device, batch, conditions.see_through, given)
