"""A network as a training calls it: giving logits, with a gradient that an attack can follow.

The code that reads a model for an evaluation does the work.
"""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from robustbench_nas.attacks.ascent import loss_and_gradient
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.data.images import Images
from robustbench_nas.defenses.method import introduce
from robustbench_nas.defenses.protocol import Defense
from robustbench_nas.evaluation.batching import BatchSize, image_shape
from robustbench_nas.evaluation.bpda.choosing import choose_surrogates, standing_in
from robustbench_nas.evaluation.bpda.stand_in import StandIn, Surrogates
from robustbench_nas.evaluation.bpda.tail import differs_in_scale_only
from robustbench_nas.evaluation.model_under_test import ModelUnderTest, examined
from robustbench_nas.models.borrowing import kept_as_it_is
from robustbench_nas.models.classifier import Classifier
from robustbench_nas.runtime.devices import device_of
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.training.loop.batches import first_images
from robustbench_nas.training.loop.examples import Examples
from robustbench_nas.training.step.defense_state import state_of

_NUDGE = 0.05


@dataclass(frozen=True)
class View:
    """How to call one network. By default it is called as it is."""

    classes: int | None = None
    """If set, the scores of this many classes are looked for in its output."""
    gives_one_probability: bool = False
    gives_probabilities: bool = False
    surrogates: Surrogates = field(default_factory=Surrogates)
    has_gradient: bool = True
    defense_reads_all: bool = False
    """Whether the defense gets the network's whole output, which it knows how to read."""

    @property
    def sees_through(self) -> bool:
        return self.gives_probabilities or bool(self.surrogates)

    def of(self, model: nn.Module) -> nn.Module:
        if self.classes is None:
            return model
        classifier = Classifier(model, self.classes, torch.float32, False, None)
        classifier.gives_one_probability = self.gives_one_probability
        seen = StandIn(classifier, self.surrogates) if self.surrogates else classifier
        return nn.Sequential(seen, _Logarithm()) if self.gives_probabilities else seen


class _Logarithm(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.clamp_min(torch.finfo(x.dtype).tiny).log()


def find_view(model: nn.Module, images: Images, threat: ThreatModel, classes: int, *, may_mask: bool) -> View:
    """Only a network that `may_mask` its logits or gradients is searched for them. It is left as it was."""
    device = device_of(model)
    x = first_images(images).to(device)
    with seeded_globals(0, device), kept_as_it_is(model):
        with torch.no_grad():
            outputs = [model.train(mode)(x.clone()) for mode in (True, False)]
        is_plain = all(isinstance(output, Tensor) and output.shape == (len(x), classes) for output in outputs)
        if is_plain and not may_mask:
            return View()
        for weight in model.parameters():
            if not weight.any():  # A layer that starts at zero would look like a mask.
                weight.detach().normal_(std=_NUDGE)
        with examined(model, images, device, BatchSize(len(x), image_shape(images), device)) as tested:
            view = _view(tested, x, threat, classes)
    return View(has_gradient=view.has_gradient) if is_plain and not view.sees_through else view


def _view(tested: ModelUnderTest, x: Tensor, threat: ThreatModel, classes: int) -> View:
    surrogates = choose_surrogates(tested, x, threat)
    with torch.no_grad():
        # A scale on the logits hinders an attack, but is a part of the training that its author meant.
        if surrogates.logits and differs_in_scale_only(standing_in(tested, surrogates)(x), tested.model(x)):
            surrogates = replace(surrogates, logits=None)
    seen = standing_in(tested, surrogates)
    _, gradient = loss_and_gradient(lambda point: seen(point)[:, -1], x)
    assert isinstance(tested.model, Classifier)
    return View(
        classes=classes,
        gives_one_probability=tested.model.gives_one_probability,
        gives_probabilities=seen.traits.gives_probabilities,
        surrogates=surrogates,
        has_gradient=bool(gradient.nan_to_num().any()) or threat.is_empty,
    )


def for_defense(
    view: View, model: nn.Module, defense: Defense, examples: Examples, threat: ThreatModel
) -> View:
    """A user's defense may be written for its network, and use the features beside the logits."""
    if view.classes is None or view.sees_through:
        return view
    x = first_images(examples.images).to(device_of(model))
    y, ids = (column[: len(x)].to(x.device) for column in (examples.images.labels, examples.ids))
    introduce(defense, examples.total, view.classes, x.shape[1:], examples.rows)
    state_of(defense).to(x.device)
    try:
        with seeded_globals(0, x.device), kept_as_it_is(model):
            defense(model, x, y, threat, ImageGenerator(0, ids))
    except Exception:
        return view
    return replace(view, defense_reads_all=True)
