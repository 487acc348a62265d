"""What a rule is: how intervals pass forward through one call, and how linear functions pass back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from robustbench_nas.core.errors import DeviceError, InputError, PluginError, first_sentence
from robustbench_nas.runtime.memory import is_out_of_memory

ROUNDING = 2.0**-24
"""The largest relative error of one operation in float32."""


class NoBoundsError(InputError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"The model cannot be bounded: {reason}.")


class NoRuleError(NoBoundsError):
    def __init__(self, what: str) -> None:
        super().__init__(f"there is no rule for {what}")
        self.what = what


@contextmanager
def failing_as_no_bounds() -> Iterator[None]:
    """A model that works may still fail while it is watched. Errors that explain themselves pass."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError | PluginError | DeviceError) or is_out_of_memory(error):
            raise
        cause = f"{type(error).__name__}: {first_sentence(error)}".rstrip(":. ")
        raise NoBoundsError(f"recording its calls fails ({cause})") from error


class Box(NamedTuple):
    """An interval for each value. The first dimension is the batch."""

    middle: Tensor
    radius: Tensor
    ball: Tensor | float | None = None
    """If given, the values are also within this L2 distance of the middle."""

    @classmethod
    def between(cls, low: Tensor, high: Tensor) -> "Box":
        return cls((high + low) / 2, (high - low) / 2)

    @property
    def low(self) -> Tensor:
        return self.middle - self.radius

    @property
    def high(self) -> Tensor:
        return self.middle + self.radius

    @property
    def size(self) -> Tensor:
        return self.middle.abs() + self.radius

    def at(self, images: Tensor | slice) -> "Box":
        return Box(self.middle[images], self.radius[images])


@dataclass(frozen=True)
class Value:
    """In a call's arguments, this stands for a tensor that depends on the image."""

    node: int
    shape: tuple[int, ...]
    """The shape for one image."""
    folds: int = 1
    """How many rows of the tensor's first dimension an image has, or 0 if a row holds several images.

    Several rows count as a dimension of `shape`. The last dimension is kept wherever it can be.
    """

    @classmethod
    def of(cls, node: int, shape: Sequence[int], images: int) -> "Value":
        if not shape or shape[0] % images:
            rows, rest = divmod(prod(shape[:-1]), images)
            return cls(node, (prod(shape) // images,) if rest or not shape else (rows, shape[-1]), folds=0)
        folds = shape[0] // images
        return cls(node, tuple(shape[1:]) if folds == 1 else (folds, *shape[1:]), folds)


class Call(NamedTuple):
    name: str
    function: Any
    arguments: dict[str, Any]
    """All of them, by their names in ATen."""
    output: Tensor
    """It has the output's type and device, and a batch of its `Value`'s shape. Its values mean nothing."""
    folds: int
    """The `folds` of the output."""
    source: str
    """The function that the model called, of which this call may be only a step."""

    def value(self, name: str) -> Value:
        """The argument `name`, which must be the only one that depends on the image."""
        varying = [key for key, argument in self.arguments.items() if isinstance(argument, Value)]
        if varying != [name]:
            raise NoRuleError(f"{self.name} with {' and '.join(varying)} depending on the image")
        return self.arguments[name]

    def on(self, x: Tensor) -> Tensor:
        """The same call with another first argument."""
        rest = dict(list(self.arguments.items())[1:])
        return self.function(x, **rest)


class Lines(NamedTuple):
    """With z the rule's linear part, the output is within `offset + slope * z ± (spread + sway * z)`."""

    offset: Tensor | None = None
    spread: Tensor | None = None
    slope: Tensor | None = None
    sway: Tensor | None = None


class Rule(ABC):
    inputs: Sequence[Value]
    is_local = False
    """Whether it works on each place alone, or is a convolution that treats both axes alike."""

    @abstractmethod
    def interval(self, *boxes: Box) -> Box:
        """In exact arithmetic."""

    @abstractmethod
    def back(self, rows: Tensor, *boxes: Box) -> Sequence[Tensor]:
        """The transpose of the linear part, on `rows` of shape (images, rows, *output), for each input."""

    def lines(self, *boxes: Box) -> Lines:
        return Lines()

    def error(self, *boxes: Box) -> Tensor | None:
        """A bound on the rounding of the model's call and of our own work on it. None if there is none."""
        return None


RULES: dict[str, Callable[[Call], Rule]] = {}
_Maker = TypeVar("_Maker", bound=Callable[[Call], Rule])


def rule_for(*names: str) -> Callable[[_Maker], _Maker]:
    """Registers a class for these ATen functions, and for their in-place forms."""

    def register(maker: _Maker) -> _Maker:
        RULES.update(dict.fromkeys(names, maker))
        return maker

    return register


def rounding(operations: int) -> float:
    """The relative error of a sum of so many products, in any order (Higham 2002), with a few to spare."""
    error = (operations + 16) * ROUNDING
    return error / (1 - error) if error < 0.5 else torch.inf


def in_one_batch(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    return function(rows.flatten(0, 1)).unflatten(0, rows.shape[:2])
