"""A problem on which strategies are compared."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from robustbench_nas.strategies.protocol import Choice


@dataclass(frozen=True)
class Instance:
    """What one search faces. All values are fractions."""

    value: Callable[[Choice], float]
    """The true worth of a choice."""
    reward: Callable[[Choice], float]
    """What the next trial earns before noise. It may depend on the trials before it."""
    best: float
    average: float

    @classmethod
    def of_table(cls, values: np.ndarray) -> Self:
        """Makes a problem of a table. `values` has one axis per decision."""
        return cls(values.item, values.item, values.max(), values.mean())


@dataclass(frozen=True)
class Problem:
    name: str
    choices: tuple[int, ...]
    draw: Callable[[int], Instance]
    """A fresh instance. Equal seeds give equal ones."""
