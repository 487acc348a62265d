"""Naming the places in a forward pass, so that a later pass can find them again."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

Site = tuple[Callable[..., Any], tuple[int, ...], int]
"""A torch function, the shape of a tensor without its batch, and how often the two have met before."""


class SiteMode(TorchFunctionMode):
    """Sees every torch call of one forward pass."""

    def __init__(self) -> None:
        super().__init__()
        self._met: Counter[tuple[Callable[..., Any], tuple[int, ...]]] = Counter()

    def site(self, function: Callable[..., Any], tensor: Tensor) -> Site:
        key = function, tuple(tensor.shape[1:])
        self._met[key] += 1
        return (*key, self._met[key])
