from importlib.util import find_spec

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import robustbench_nas as rb
from robustbench_nas.plugins.components import resolve
from robustbench_nas.strategies.driver import start_strategy

NAMES = [
    *["abandit", "ucbnas", "ucbnas-pruning", "random", "surrogate", "evolution"],
    pytest.param("tpe", marks=pytest.mark.skipif(not find_spec("optuna"), reason="needs the optuna extra")),
]


def share_of_ones(choice):
    return choice.count(1) / len(choice)


def run(name, choices, budget, seed, *, peek=False):
    search, asked = start_strategy(resolve("strategies", name), choices, budget, seed), []
    for _ in range(search.trials):
        asked.append(search.ask())
        search.tell(asked[-1], share_of_ones(asked[-1]))
        if peek:
            search.recommend(), search.scores()
    return asked, search.recommend(), search.scores()


@pytest.mark.parametrize("name", NAMES)
def test_schedules_have_the_papers_lengths(name):
    lengths = [
        start_strategy(resolve("strategies", text), [9] * 60, None, 0).trials
        for text in (name, f"{name}:repeats=1")
    ]
    assert lengths == ([225, 81] if name == "ucbnas" else [141, 53])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=12)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.none() | st.integers(1, 20), st.integers())
def test_any_space_and_budget_replays_exactly_whether_or_not_it_is_watched(name, choices, budget, seed):
    outcome = run(name, choices, budget, seed)
    assert outcome == run(name, choices, budget, seed, peek=True)
    assert len(outcome[0]) <= (budget or 40)


@pytest.mark.parametrize("name", NAMES)
def test_seeds_give_different_searches(name):
    assert run(name, [5] * 6, 8, 0)[0] != run(name, [5] * 6, 8, 1)[0]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("budget", [1, 2, 12, None])
def test_the_best_option_tried_is_recommended(name, budget):
    tried = []

    def reward(choice):
        tried.append(choice)
        return np.float32([0.2, 0.9, 0.0, 0.5])[choice]

    best = rb.optimize(name, choices=[4], reward=reward, budget=budget)
    assert best == max(list(tried), key=reward)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"strategy": "abandid"}, "Did you mean 'abandit'"),
        ({"strategy": "abandit:smoothing=0"}, "smoothing=0"),
        ({"strategy": "surrogate", "budget": 1001}, "at most 1000 trials"),
        ({"choices": []}, "number of options"),
        ({"choices": 5}, "number of options"),
        ({"choices": [3, 0]}, "number of options"),
        ({"choices": [10**9]}, "number of options"),
        ({"choices": [["skip", "conv"]]}, "number of options"),
        ({"budget": 0}, "at least 1"),
        ({"budget": 2.5}, "whole number"),
        ({"seed": None}, "seed"),
        ({"reward": 0.5}, "function"),
        ({"reward": lambda _: 53.0}, "Divide a percentage"),
        ({"reward": lambda _: float("nan")}, "nan"),
        ({"reward": lambda _: -0.1}, "not a loss"),
        ({"reward": lambda _: None}, "one number"),
        ({"reward": lambda _: np.ones(2)}, "one number"),
    ],
)
def test_bad_input_names_the_hint(arguments, message):
    with pytest.raises(rb.InputError, match=message):
        rb.optimize(**{"strategy": "abandit", "choices": [3, 3], "reward": share_of_ones} | arguments)
