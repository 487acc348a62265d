"""What a defense is."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, Protocol

from torch import Tensor, nn

from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.threat import ThreatModel

AttackMode = Literal["train", "eval"]
"""A network with batch norm can learn to tell the two apart, and so escape an attack made in eval mode."""


class Defense(Protocol):
    """Gives a batch's training loss. The model arrives in train mode and must leave so.

    A defense that is an `nn.Module` moves to the model's device, and its state is checkpointed.
    One that sets `adversarial = False` has its best epoch chosen by clean accuracy.
    One with `wrap(model)` has the module that it returns trained, saved and judged in the model's place.
    """

    def __call__(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor: ...


def is_adversarial(defense: Defense) -> bool:
    return getattr(defense, "adversarial", True)


@contextmanager
def attacked_in(mode: AttackMode, model: nn.Module) -> Iterator[None]:
    model.train(mode == "train")
    try:
        yield
    finally:
        model.train()
