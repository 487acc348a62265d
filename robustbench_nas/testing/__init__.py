"""Checks of a plugin against its contract, for its author's tests.

Each takes a registered name with any options, or the plugin itself, and raises AssertionError with
everything that is wrong.
"""

from collections.abc import Callable
from typing import Any

from robustbench_nas.plugins.registry import Kind
from robustbench_nas.testing.contracts import find_faults

__all__ = ["check_attack", "check_defense", "check_op", "check_scorer", "check_space", "check_strategy"]


def check_op(op: str | Callable[..., Any]) -> None:
    _check("ops", op)


def check_strategy(strategy: str | Callable[..., Any]) -> None:
    _check("strategies", strategy)


def check_space(space: str | Callable[..., Any]) -> None:
    _check("spaces", space)


def check_scorer(scorer: str | Callable[..., Any]) -> None:
    _check("scorers", scorer)


def check_defense(defense: str | Callable[..., Any]) -> None:
    _check("defenses", defense)


def check_attack(attack: str | Callable[..., Any]) -> None:
    _check("attacks", attack)


def _check(kind: Kind, plugin: str | Callable[..., Any]) -> None:
    if faults := find_faults(kind, plugin):
        raise AssertionError("\n".join(faults))
