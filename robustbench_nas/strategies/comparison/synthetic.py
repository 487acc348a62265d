"""Built-in problems. Each seed draws new effects, so a strategy cannot be fitted to one instance."""

import math
from itertools import combinations, count

import numpy as np

from robustbench_nas.core.values import derive_seed
from robustbench_nas.strategies.comparison.problem import Instance, Problem
from robustbench_nas.strategies.protocol import Choice

_EDGES, _OPS = 60, 9
_EVERY_EDGE = np.arange(_EDGES)
_CELL = (5,) * 6


def _effects(seed: int, name: str) -> np.ndarray:
    return np.random.default_rng(derive_seed(seed, name)).normal(0, 0.006, (_EDGES, _OPS))


def _rising(seed: int) -> Instance:
    """Makes a problem on the paper's space. Effects add up, on top of a learning curve that dwarfs them."""
    effects, trials = _effects(seed, "rising"), count()

    def value(choice: Choice) -> float:
        return effects[_EVERY_EDGE, choice].sum()

    def reward(choice: Choice) -> float:
        return 0.25 + 0.35 * (1 - math.exp(-next(trials) / 40)) + value(choice)

    return Instance(value, reward, effects.max(axis=1).sum(), effects.mean(axis=1).sum())


def _shared_weights(seed: int) -> Instance:
    """Makes an op count only as far as it has been trained, so a mediocre favourite can look the best."""
    worth = 0.5 / _EDGES + _effects(seed, "shared-weights")
    trained = np.zeros_like(worth)

    def value(choice: Choice) -> float:
        return worth[_EVERY_EDGE, choice].sum()

    def reward(choice: Choice) -> float:
        trained[_EVERY_EDGE, choice] += 1
        return 0.1 + (worth * (1 - np.exp(-trained / 5)))[_EVERY_EDGE, choice].sum()

    return Instance(value, reward, worth.max(axis=1).sum(), worth.mean(axis=1).sum())


def _interacting(seed: int) -> Instance:
    """Makes a problem on one cell. Half of the variance comes from single edges, and half from pairs."""
    rng = np.random.default_rng(derive_seed(seed, "interacting"))
    values = np.full(_CELL, 0.5)
    for size in (1, 2):
        groups = list(combinations(range(len(_CELL)), size))
        for group in groups:
            shape = [options if edge in group else 1 for edge, options in enumerate(_CELL)]
            values += rng.normal(0, 0.05 / math.sqrt(len(groups)), shape)
    return Instance.of_table(values)


SYNTHETIC = {
    problem.name: problem
    for problem in (
        Problem("interacting", _CELL, _interacting),
        Problem("rising", (_OPS,) * _EDGES, _rising),
        Problem("shared-weights", (_OPS,) * _EDGES, _shared_weights),
    )
}
