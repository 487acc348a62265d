"""The length of ABandit's search, which other strategies match so that they cost the same."""

from collections.abc import Sequence


def abandit_trials(choices: Sequence[int], repeats: int) -> int:
    """K first trials, then T·(K + ... + 2), where K is the most options that a decision has."""
    most = max(choices)
    return most + repeats * sum(range(2, most + 1))
