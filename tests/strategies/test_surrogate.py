from itertools import count, product

import numpy as np
import pytest

import robustbench_nas as rb
from robustbench_nas.strategies.comparison.compare import compare
from robustbench_nas.strategies.comparison.synthetic import SYNTHETIC
from robustbench_nas.strategies.comparison.table import load_table
from robustbench_nas.strategies.reward_model import RewardModel
from robustbench_nas.strategies.surrogate import Surrogate


def test_the_model_recovers_known_effects_under_a_learning_curve():
    choices, rng = [3, 4, 2, 1], np.random.default_rng(0)
    effects = np.array([-2, 0, 2, 3, -1, -1, -1, 1, -1, 0]) / 100
    model, rewards = RewardModel(choices, 60), []
    for trial in range(60):
        choice = rng.integers(choices)
        rewards.append(0.6 - 0.4 * np.exp(-trial / 15) + effects[model.starts + choice].sum())
        model.observe(tuple(choice), rewards[-1])
    means, deviations = model.effects()
    assert means * np.std(rewards) == pytest.approx(effects, abs=0.004)
    assert deviations[-1] == 0


def test_the_model_is_least_sure_of_what_was_never_tried():
    model = RewardModel([3, 3], 12)
    for choice in list(product(range(2), range(3))) * 2:
        model.observe(choice, 0.1 * sum(choice))
    candidates = np.array([[0, 1], [2, 1]])
    tried, untried = model.bound(candidates, 1) - model.bound(candidates, 0)
    assert untried > 3 * tried > 0


def test_an_interaction_with_no_main_effect_is_found():
    def reward(choice):
        return 0.3 + 0.2 * (choice[0] == choice[1]) + 0.2 * (choice[2] + choice[3] == 2)

    found = [
        rb.optimize("surrogate", choices=[3] * 4, reward=reward, budget=30, seed=seed) for seed in range(4)
    ]
    assert [reward(choice) for choice in found] == pytest.approx([0.7] * 4)


def test_late_trials_are_not_mistaken_for_good_ones():
    effects = np.random.default_rng(0).permuted(np.tile([0, 0, 0, 0.01], (8, 1)), axis=1)
    trials = count()

    def reward(choice):
        return 0.7 - 0.6 * np.exp(-next(trials) / 25) + effects[range(8), choice].sum()

    best = rb.optimize("surrogate", choices=[4] * 8, reward=reward, budget=60)
    assert best == tuple(effects.argmax(axis=1))


def test_bad_options_are_dropped_and_scores_rank_the_decisions():
    search, asked = Surrogate([9, 9, 9], 60, 0), []
    for _ in range(search.trials):
        asked.append(search.ask())
        search.tell(asked[-1], np.dot(asked[-1], [0.02, 0.06, 0.04]))
    assert np.min(asked[-10:]) >= 3
    assert search.recommend() == (8, 8, 8)
    assert np.argsort(search.scores()).tolist() == [0, 2, 1]


@pytest.mark.filterwarnings("error")
def test_rewards_that_never_change_leave_it_exploring():
    tried = set()
    rb.optimize("surrogate", choices=[5] * 6, reward=lambda choice: tried.add(choice) or 0.1135, budget=30)
    assert len(tried) == 30


@pytest.mark.slow
def test_it_gains_half_as_much_again_as_abandit_on_sixty_edges():
    found = compare(["surrogate", "abandit"], [SYNTHETIC["rising"]], budget=None, seeds=range(10), noise=0.01)
    assert found.overall["surrogate"].gain > 1.5 * found.overall["abandit"].gain


@pytest.mark.slow
def test_on_real_cells_it_beats_random_search_and_evolution(data_dir):
    table = data_dir / "nas-robust-table" / "cells.csv"
    if not table.exists():
        pytest.skip("needs nas-robust-table/cells.csv in the data folder")
    problems = load_table(table, "edge*", ["cifar10_pgd_8", "cifar100_pgd_8"], None)
    found = compare(["surrogate", "evolution"], problems, budget=47, seeds=range(50), noise=0.01)
    assert all(found.overall["surrogate"].against[rival].high < 0 for rival in ("random", "evolution"))
