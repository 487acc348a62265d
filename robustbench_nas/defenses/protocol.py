"""What a defense is."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, Protocol, runtime_checkable

from torch import Tensor, nn

from robustbench_nas.attacks.losses import cross_entropy
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.runtime.torch_internals import is_batch_norm

AttackMode = Literal["train", "eval", "batch"]
"""A network with batch norm can learn to tell the modes apart, and escape an attack made in eval mode.

"batch" is train mode in which the attack's passes leave batch norm's running statistics alone. Those then
describe the images that the network was trained on, and not the attack's starts.
"""


class Defense(Protocol):
    """Gives a batch's training loss. The model arrives in train mode and must leave so.

    A defense that is an `nn.Module` moves to the model's device, and its state is checkpointed.
    One that sets `adversarial = False` has its best epoch chosen by clean accuracy.
    One with `threats` serves only the kinds of threat that are named there.
    One with a `smoothing_sigma` has its checks made on the classifier that is smoothed with that noise.
    One with `wrap(model)` has the module that it returns trained, saved and judged in the model's place.
    One with `set_progress(done)` is told before each step what fraction of the training is over.

    >>> def on_noise(model, x, y, threat, generator):
    ...     from torch.nn.functional import cross_entropy
    ...
    ...     return cross_entropy(model(threat.sample(x, generator)), y)
    >>> generator = rb.ImageGenerator(0, labels.new_tensor(range(len(labels))))
    >>> on_noise(model, images, labels, rb.ThreatModel.parse(0.1), generator).shape
    torch.Size([])
    """

    def __call__(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor: ...


@runtime_checkable
class TwoPartDefense(Protocol):
    """A defense whose attack can run apart from its loss, as soft labels and one-pass AWP need.

    In both methods `y` holds either labels or a row of class probabilities for each image.
    """

    def make_examples(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor: ...

    def training_loss(self, model: nn.Module, x: Tensor, x_adv: Tensor, y: Tensor) -> Tensor: ...


class TwoPartLoss(ABC):
    """The base of the built-in defenses. By default, the loss is the examples' cross-entropy."""

    @abstractmethod
    def make_examples(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor: ...

    def training_loss(self, model: nn.Module, x: Tensor, x_adv: Tensor, y: Tensor) -> Tensor:
        return cross_entropy(model(x_adv), y).mean()

    def __call__(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor:
        return self.training_loss(model, x, self.make_examples(model, x, y, threat, generator), y)


def is_adversarial(defense: Defense) -> bool:
    return getattr(defense, "adversarial", True)


def checked_under(defense: Defense, threat: ThreatModel) -> ThreatModel:
    return threat.smoothed(getattr(defense, "smoothing_sigma", None))


@contextmanager
def attacked_in(mode: AttackMode, model: nn.Module) -> Iterator[None]:
    """Puts `model` in `mode` meanwhile. In a model that is training, layers in eval mode stay frozen."""
    modes = {layer: layer.training for layer in model.modules()}
    if mode == "eval" or not model.training:
        model.train(mode != "eval")
    layers = model.modules() if mode == "batch" else ()
    momenta = {norm: norm.momentum for norm in layers if is_batch_norm(norm)}
    for norm in momenta:
        norm.momentum = 0.0
    try:
        yield
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum
        for layer, was_training in modes.items():  # Parents come first, so each layer ends in its own mode.
            if layer.training != was_training:
                layer.train(was_training)
