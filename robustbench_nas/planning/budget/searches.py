"""Giving a search the size and the length that its part of a time budget holds."""

import math
from collections.abc import Callable
from dataclasses import replace

from robustbench_nas.planning.budget.budget import Budget
from robustbench_nas.planning.budget.families import best_size
from robustbench_nas.planning.rows.searches import ResolvedSearch
from robustbench_nas.searching.scorers.trained import TRIAL_IMAGES, open_scorer
from robustbench_nas.searching.spaces.opening import open_space
from robustbench_nas.searching.spaces.residual import default_cap
from robustbench_nas.stages.inputs import open_data
from robustbench_nas.stages.kinds.searching import SearchSpec
from robustbench_nas.strategies.driver import start_strategy
from robustbench_nas.training.choosing.defaults import Keys

_CAPS = ("max_multiply_adds", "max_parameters")
Maker = Callable[[ResolvedSearch], tuple[SearchSpec, Keys]]


def within_budget(budget: Budget, search: ResolvedSearch, make: Maker) -> tuple[SearchSpec, Keys]:
    """Returns the spec, and the keys chosen for it. What the user wrote stays."""
    plain, scorer = make(search)[0], open_scorer(search.scorer)
    (info, images), sized = open_data(plain.data, budget.yardstick.data_dir), Keys()

    def size() -> float | None:
        work = default_cap(info) * budget.typical_seconds / budget.yardstick.seconds_an_image(plain)
        return None if math.isnan(work) else float(f"{best_size(work, info, len(images)):.2g}")

    if search.space and [search.space.options.get(cap, 0) for cap in _CAPS] == [None, None]:
        sized = {_CAPS[0]: budget.once(f"size of {plain.key}", size)}
        search = replace(
            search, space=search.space.model_copy(update={"options": search.space.options | sized})
        )
    lengths = {"trials", *(("epoch_images", "held_out") if scorer.trains else ())}
    lengths -= search.settings.model_fields_set

    def with_keys(keys: Keys) -> tuple[SearchSpec, Keys]:
        left_out = {key: value for key, value in keys.items() if key in lengths}
        if "held_out" in left_out:
            left_out["held_out"] = min(left_out["held_out"], plain.settings.held_out_images(len(images)))
        spec, chosen = make(replace(search, settings=search.settings.model_copy(update=left_out)))
        return spec, sized | left_out | chosen

    choices = open_space(search.space, search.settings, info).choices
    trials = start_strategy(plain.strategy, choices, plain.settings.trials, 0).trials
    usual = len(images) if scorer.shares_weights else TRIAL_IMAGES
    return with_keys(budget.search_length(lambda keys: with_keys(keys)[0], trials, usual))
