"""What the checks of every kind of plugin are written with."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_nas.attacks.randomness import ImageGenerator

Factory = Callable[..., Any]
Cases = Iterator[tuple[str, Callable[[], None]]]
"""Each case in words, and its check."""


class FaultError(Exception):
    """The message goes on from "With <case>, "."""


def require(holds: object, fault: str) -> None:
    if not holds:
        raise FaultError(fault)


def small_problem(images: int, classes: int) -> tuple[nn.Module, Tensor, Tensor]:
    """A smooth model, and images that it classifies correctly."""
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(4 * 6 * 5, classes))
    x = torch.rand(images, 3, 8, 7)
    return model, x, model(x).argmax(1)


def generator_for(x: Tensor) -> ImageGenerator:
    return ImageGenerator(0, torch.arange(len(x)))


def weights_of(model: nn.Module) -> Tensor:
    return nn.utils.parameters_to_vector(model.parameters()).detach().clone()
