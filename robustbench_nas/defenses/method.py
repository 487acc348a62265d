"""The base of a defense that knows its examples."""

import math
import re

import torch
from torch import Tensor, nn

from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.errors import PluginError
from robustbench_nas.core.threat import ThreatModel

_OUR_CURVES = ("epoch", "lr", "loss", "clean", "robust", "Training loss")


class Method(nn.Module):
    """A defense that knows which example is which, keeps state for each, and logs numbers of its own.

    A subclass writes `loss`, and `setup` if it has state. Its buffers and parameters are checkpointed.
    """

    examples: int
    """How many rows the training split has, with any extra images. Each index is below this."""
    rows: Tensor
    """For each index, the row in your training set. They differ only if test images were left out of it."""
    classes: int
    """How many classes there are."""
    image_shape: tuple[int, ...]
    """An image's channels, height and width."""
    progress: float
    """The fraction of the training that is over."""

    def __init__(self) -> None:
        super().__init__()
        self.progress, self.per_example_names = 0.0, list[str]()
        self.logged: dict[str, list[Tensor]] = {}

    def setup(self) -> None:
        """It is called once, when `examples`, `classes` and `image_shape` are known."""

    def loss(
        self,
        model: nn.Module,
        x: Tensor,
        y: Tensor,
        threat: ThreatModel,
        generator: ImageGenerator,
        index: Tensor,
    ) -> Tensor:
        """The loss of one batch. `index` has each image's row in the training split."""
        raise PluginError(
            f"{type(self).__name__} needs a method loss(model, x, y, threat, generator, index)."
        )

    def register_per_example(self, name: str, values: Tensor) -> None:
        """Keep `values`, which has a row for each example, as the attribute `name`. Write to it at
        `index`."""
        if values.shape[:1] != (self.examples,):
            raise PluginError(f"{name} needs a row for each of the {self.examples} examples.")
        self.register_buffer(name, values.detach())
        self.per_example_names.append(name)

    def log(self, name: str, value: Tensor | float) -> None:
        """Add the mean of `value` to the curve `name`, which gets one point for each epoch."""
        if name in _OUR_CURVES or not re.fullmatch(r"\w[\w -]*", name):
            raise PluginError(
                f"Name a curve with letters, digits and spaces, and none of {', '.join(_OUR_CURVES)}."
            )
        self.logged.setdefault(name, []).append(torch.as_tensor(value).detach().float().mean())

    def set_progress(self, done: float) -> None:
        self.progress = done

    def forward(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor:
        return self.loss(model, x, y, threat, generator, generator.image_ids)


def introduce(
    defense: object, examples: int, classes: int, image_shape: tuple[int, ...], rows: Tensor | None = None
) -> None:
    """Tell a defense of its data, if it is one that asks."""
    if isinstance(defense, Method):
        defense.examples, defense.classes, defense.image_shape = examples, classes, tuple(image_shape)
        defense.rows = torch.arange(examples) if rows is None else rows
        defense.setup()


def per_example_state(defense: object) -> list[Tensor]:
    return (
        [getattr(defense, name) for name in defense.per_example_names] if isinstance(defense, Method) else []
    )


def take_logged(defense: object) -> dict[str, float]:
    """The mean of each curve since the last call."""
    if not isinstance(defense, Method):
        return {}
    means = {name: sum(map(float, values)) / len(values) for name, values in defense.logged.items()}
    defense.logged.clear()
    return {name: mean for name, mean in means.items() if math.isfinite(mean)}
