"""Running every strategy on every problem, with equal budgets and the same seeds."""

from collections.abc import Callable, Sequence

from robustbench_nas.plugins.components import resolve
from robustbench_nas.plugins.objects import label
from robustbench_nas.strategies.comparison.problem import Problem
from robustbench_nas.strategies.comparison.results import (
    CONTROL,
    Comparison,
    ProblemResult,
    estimate,
    standings,
)
from robustbench_nas.strategies.comparison.search import Search, checkpoints, run_search
from robustbench_nas.strategies.driver import start_strategy
from robustbench_nas.strategies.schedule import abandit_trials


def compare(
    strategies: Sequence[str],
    problems: Sequence[Problem],
    *,
    budget: int | None,
    seeds: Sequence[int],
    noise: float,
    progress: Callable[[float], None] = lambda _: None,
) -> Comparison:
    """Compares the strategies and random search. The default budget is that of the paper's ABandit."""
    components = {label(text): resolve("strategies", text) for text in (*strategies, CONTROL)}
    budgets = [budget or abandit_trials(problem.choices, repeats=3) for problem in problems]
    # Whatever a strategy refuses is refused before any work.
    for problem, trials in zip(problems, budgets, strict=True):
        for component in components.values():
            start_strategy(component, problem.choices, trials, seeds[0])

    searches: list[dict[str, list[Search]]] = [{text: [] for text in components} for _ in problems]
    for done, seed in enumerate(seeds, start=1):
        for problem, trials, found in zip(problems, budgets, searches, strict=True):
            for text, component in components.items():
                found[text].append(run_search(component, problem, checkpoints(trials), noise, seed))
        progress(done / len(seeds))
    results = [_result(*parts) for parts in zip(problems, budgets, searches, strict=True)]
    return Comparison(seeds=list(seeds), noise=noise, problems=results, overall=standings(searches))


def _result(problem: Problem, budget: int, searches: dict[str, list[Search]]) -> ProblemResult:
    curves = {
        text: {
            stop: estimate([search.regrets[index] for search in by_seed])
            for index, stop in enumerate(checkpoints(budget))
        }
        for text, by_seed in searches.items()
    }
    return ProblemResult(
        name=problem.name,
        choices=problem.choices,
        budget=budget,
        standings=standings([searches]),
        curves=curves,
    )
