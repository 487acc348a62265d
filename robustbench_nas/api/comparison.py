"""`rb.compare_strategies`, which trains nothing and needs no torch."""

import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console

from robustbench_nas.core.errors import InputError, explaining_full_disk, suggest
from robustbench_nas.core.paths import PathLike, user_path
from robustbench_nas.execution.display import progress_bars
from robustbench_nas.plugins.objects import named
from robustbench_nas.reporting.comparison import save_comparison
from robustbench_nas.strategies.comparison.compare import compare
from robustbench_nas.strategies.comparison.problem import Problem
from robustbench_nas.strategies.comparison.synthetic import SYNTHETIC
from robustbench_nas.strategies.comparison.table import load_table


def compare_strategies(
    problems: str | PathLike | Sequence[PathLike] = "interacting",
    *,
    strategies: Sequence[Any] = ("surrogate", "evolution", "abandit"),
    budget: int | None = None,
    seeds: int = 30,
    first_seed: int = 0,
    noise: float = 1.0,
    decisions: str = "edge*",
    columns: Sequence[str] = (),
    unit: str | None = None,
    out: PathLike | None = None,
) -> dict[str, Any]:
    """Compare search strategies at equal budgets, on tables of architectures or synthetic problems.

    The arguments are the flags of `rbnas compare-strategies`, and the result is what its `--json` prints.

    >>> found = rb.compare_strategies("interacting", strategies=["evolution"], budget=20, seeds=5)
    >>> sorted(found["overall"])
    ['evolution', 'random']
    """
    if not 0 <= noise <= 100:
        raise InputError(f"--noise is {noise}. Give points of accuracy, from 0 to 100.")
    if seeds < 5 or not problems or (budget is not None and budget < 1):
        raise InputError("A comparison needs a problem, at least 5 seeds, and a budget of at least 1.")
    names = [problems] if isinstance(problems, str | os.PathLike) else problems
    loaded = _load([os.fspath(name) for name in names], decisions, columns, unit)
    if out:
        with explaining_full_disk():
            user_path(out).mkdir(parents=True, exist_ok=True)
    texts = [
        named("strategies", one)
        for one in (strategies if isinstance(strategies, list | tuple) else [strategies])
    ]
    with progress_bars(Console(stderr=True, quiet=not sys.stderr.isatty())) as progress:
        numbers = range(first_seed, first_seed + seeds)
        comparison = compare(
            texts,
            loaded,
            budget=budget,
            seeds=numbers,
            noise=noise / 100,
            progress=partial(progress, "Searching"),
        )
    if out:
        save_comparison(comparison, user_path(out))
    return comparison.model_dump(mode="json")


def _load(names: Sequence[str], decisions: str, columns: Sequence[str], unit: str | None) -> list[Problem]:
    problems = []
    for name in names:
        if name in SYNTHETIC:
            problems.append(SYNTHETIC[name])
        elif Path(name).is_file():
            problems += load_table(Path(name), decisions, columns, unit)
        else:
            raise InputError(f"{name!r} is neither a file nor a built-in problem. {suggest(name, SYNTHETIC)}")
    if len({problem.name for problem in problems}) < len(problems):
        raise InputError(
            "Two problems have the same name. Rename a column, or compare on one table at a time."
        )
    return problems
