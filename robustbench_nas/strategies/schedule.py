"""The parts of ABandit's schedule that other strategies share."""

from collections.abc import Sequence

import numpy as np

from robustbench_nas.strategies.protocol import Choice


def abandit_trials(choices: Sequence[int], repeats: int) -> int:
    """Returns K first trials, then T·(K + ... + 2), where K is the most options that a decision has."""
    most = max(choices)
    return most + repeats * sum(range(2, most + 1))


def balanced_round(choices: Sequence[int], rng: np.random.Generator) -> list[Choice]:
    """Returns K trials that try every option of every decision, in a random order per decision."""
    orders = [np.resize(rng.permutation(options), max(choices)).tolist() for options in choices]
    return list(zip(*orders, strict=True))
