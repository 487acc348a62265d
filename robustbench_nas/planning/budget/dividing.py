"""Dividing a time budget among a plan's searches, trainings and evaluations."""

import math
from collections.abc import Callable

from robustbench_nas.core.durations import in_words
from robustbench_nas.core.errors import InputError
from robustbench_nas.grids.grid import Grid
from robustbench_nas.planning.budget.budget import Budget
from robustbench_nas.planning.stage_graph import Plan
from robustbench_nas.stages.inputs import open_data

_FOR_SEARCHES, _FOR_RACES, _FOR_A_LONE_SEARCH, _FOR_TESTS = 0.35, 0.17, 0.9, 0.06
# A shorter race is won by whatever leaves chance first, so it takes more of a small budget.
_SHORTEST_RACE, _MOST_FOR_RACES = 55, 0.5
_FEWEST_TEST_IMAGES = 200
_SHORTEST_TRAINING = 3.0
_SHARES = "shares"


def plan_within(budget: Budget, grid: Grid, make: Callable[[], Plan], *, only_searches: bool = False) -> Plan:
    """Every training whose length is left open gets the same time, which is what the rest leaves.

    While `budget.waits_for` has stages, the plan is a forecast. Run those, and plan again.
    """
    if not budget.seconds:
        return _planned(budget, make)
    budget.search_seconds, budget.typical_seconds = budget.once(
        "first shares", lambda: _first_shares(budget, grid, only_searches)
    )
    if not (shares := budget.known(_SHARES)):
        budget.is_draft, budget.training_seconds, budget.test_images = True, budget.typical_seconds, None
        shares = _shares(budget, _planned(budget, make))
        if not budget.waits_for:
            budget.once(_SHARES, lambda: shares)
    budget.is_draft, (budget.training_seconds, budget.test_images) = bool(budget.waits_for), shares
    plan = _planned(budget, make)
    if budget.open_stages:
        advice = f"Of the time budget, each training whose length was left open gets {in_words(shares[0])}"
        advice += ", or more in proportion to its training_time." if grid.shortest_training else "."
        plan.advice[advice] = None
    return plan


def _planned(budget: Budget, make: Callable[[], Plan]) -> Plan:
    budget.open_stages, budget.waits_for = set(), {}
    plan = make()
    budget.open_stages &= plan.specs.keys()
    if not plan.tables and not budget.open_stages:  # A lone search has nothing that waits for it.
        budget.waits_for = {}
    return plan


def _first_shares(budget: Budget, grid: Grid, only_searches: bool) -> tuple[float, float]:
    """Returns the seconds of each search or race, and roughly those of each training."""
    blocks = [block for table in grid.tables for block in table.blocks.values() if not block.is_given]
    searches = sum(len(one.strategies) * math.ceil(len(one.seeds) / one.seeds_per_search) for one in blocks)
    races = sum(len(block.defenses) for block in blocks if block.has_a_race)
    trainings = sum(
        max(1, len(one.models + one.strategies)) * len(one.defenses) * len(one.seeds) * budget.weight(one)
        for one in blocks
    )
    for_races = max(
        _FOR_RACES, min(_MOST_FOR_RACES, races * _SHORTEST_RACE / budget.workers / max(1, budget.left))
    )
    is_searched = searches or any(block.search.trials for block in blocks if block.has_a_race)
    fraction = (
        _FOR_A_LONE_SEARCH if only_searches else _FOR_SEARCHES if is_searched else for_races * bool(races)
    )
    # A race's entrants run at once, whereas most of a search's trials wait for the one before.
    turns = math.ceil(searches / budget.workers) + races
    training = budget.left * (1 if only_searches else 1 - fraction - _FOR_TESTS)
    return (
        max(_SHORTEST_TRAINING, fraction * budget.left / max(1, turns)),
        max(_SHORTEST_TRAINING, training / max(1, math.ceil(trainings / budget.workers))),
    )


def _shares(budget: Budget, draft: Plan) -> tuple[float, int | None]:
    """Returns the seconds of each open training, and how many test images there is time for."""
    assert draft.run is not None
    estimate = budget.yardstick.estimate(draft.specs, draft.run.unfinished(draft.stages))
    costs = {key: cost for key, cost in estimate.items() if not math.isnan(cost)}
    trainings = round(sum(costs.pop(key, 0) for key in budget.open_stages) / budget.training_seconds)
    tests = [key for key in costs if (data := draft.specs[key].data).split == "test" and not data.limit]
    test_images, allowed = None, _FOR_TESTS * budget.seconds * budget.workers
    if (needed := sum(costs[key] for key in tests)) > allowed:
        sizes = {key: len(open_data(draft.specs[key].data, budget.yardstick.data_dir)[1]) for key in tests}
        test_images = max(_FEWEST_TEST_IMAGES, int(round(max(sizes.values()) * allowed / needed, -2)))
        costs |= {key: costs[key] * min(1, test_images / sizes[key]) for key in tests}
    rest = sum(costs.values()) / budget.workers
    turns = math.ceil(trainings / budget.workers)
    least = max(rest + turns * _SHORTEST_TRAINING, *costs.values(), 0)
    if budget.is_new and least > budget.left + budget.seconds / 10:
        raise InputError(_too_short(budget, draft, costs, least))
    return max(_SHORTEST_TRAINING, (budget.left - rest) / max(1, turns)), test_images


def _too_short(budget: Budget, plan: Plan, costs: dict[str, float], least: float) -> str:
    cuts = {"train": "train.epochs", "search": "search.trials", "test": "test_images, or attacks"}
    by_cut = dict.fromkeys(["rows or seeds", *cuts.values()], 0.0)
    by_cut["rows or seeds"] = len(budget.open_stages) * _SHORTEST_TRAINING
    for key, cost in costs.items():
        spec = plan.specs[key]
        by_cut[cuts["search" if spec.kind == "search" else spec.data.split]] += cost
    return (
        f"The time budget of {in_words(budget.seconds)} cannot hold this plan, which needs about "
        f"{in_words(least + budget.seconds - budget.left)}. Raise it, or cut what costs most: "
        f"{max(by_cut, key=by_cut.__getitem__)}."
    )
