"""What a search space plugin must be.

A plugin is `factory(info, **options)`; a file's may leave `info` out.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torch import nn


class Space(Protocol):
    """Named decisions, and the network that a value for each of them gives.

    It may also have `genotype(chosen)`, which turns the chosen values into the JSON dict that is stored and
    that `network` gets. Without it, that is the chosen values themselves.

    >>> from torch import nn
    >>> class Widths:
    ...     decisions = {"hidden": [8, 16, 32]}
    ...     def __init__(self, info):
    ...         self.inputs, self.classes = info.channels * info.height * info.width, info.classes
    ...     def network(self, values):
    ...         layers = nn.Linear(self.inputs, values["hidden"]), nn.Linear(values["hidden"], self.classes)
    ...         return nn.Sequential(nn.Flatten(), layers[0], nn.ReLU(), layers[1])
    >>> keys = {"search.space": Widths, "search.scorer": "parameters", "search.trials": 9}
    >>> rb.search(dataset="digits", eps=0.1, strategy="random", set=keys, progress=False).genotype.values
    {'hidden': 32}
    """

    decisions: Mapping[str, Sequence[Any]]
    """Each decision's options, which are numbers, texts or other JSON values."""

    def network(self, values: dict[str, Any]) -> nn.Module:
        """A new network that takes normalised images."""
