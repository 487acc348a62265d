"""The contract of a strategy."""

from functools import partial

from robustbench_nas.strategies.driver import CheckedStrategy
from robustbench_nas.strategies.protocol import Choice
from robustbench_nas.testing.faults import Cases, Factory, require

_MOST_TRIALS = 60


def cases(factory: Factory) -> Cases:
    for choices, budget in [((3, 5, 2, 1), 20), ((4, 4), 1), ((3, 3), None), ((9,) * 60, 12)]:
        case = f"{len(choices)} decisions and a budget of {budget}"
        yield case, partial(_replays, factory, choices, budget)


def _replays(factory: Factory, choices: tuple[int, ...], budget: int | None) -> None:
    search = partial(_search, factory, choices, budget)
    first = search(watched=False)
    require(
        search(watched=False) == first,
        "the same seed and rewards gave other trials, so it cannot resume; draw only from the seed",
    )
    require(search(watched=True) == first, "calling recommend() or scores() changes later trials")


def _search(factory: Factory, choices: tuple[int, ...], budget: int | None, *, watched: bool) -> list[Choice]:
    strategy, asked = CheckedStrategy("", factory(choices, budget, 0), choices, budget), []
    for _ in range(min(strategy.trials, _MOST_TRIALS)):
        asked.append(strategy.ask())
        strategy.tell(asked[-1], sum(asked[-1]) / sum(choices))
        if watched:
            strategy.recommend()
            strategy.scores()
    return [*asked, strategy.recommend()]
