import sys

import pytest

import robustbench_nas as rb
from robustbench_nas.strategies.evolution import RegularisedEvolution


def test_evolution_changes_one_decision_of_the_best_that_is_still_alive():
    evolution = RegularisedEvolution([4, 4, 4, 1], None, 0, population=2, tournament=2)
    for choice, reward in [((0, 0, 0, 0), 0.9), ((1, 1, 1, 0), 0.6), ((2, 2, 2, 0), 0.3)]:
        evolution.tell(choice, reward)
    children = {evolution.ask() for _ in range(100)}
    assert len(children) == 9
    assert all(child.count(1) == 2 for child in children)
    assert evolution.recommend() == (0, 0, 0, 0)


def test_tpe_quietly_moves_towards_high_rewards(capfd):
    pytest.importorskip("optuna")
    rewards = []

    def reward(choice):
        rewards.append(choice.count(2) / 3)
        return rewards[-1]

    rb.optimize("tpe", choices=[4] * 3, reward=reward, budget=40)
    # Chance is a quarter.
    assert sum(rewards[20:]) / 20 > 0.4
    assert capfd.readouterr() == ("", "")


def test_tpe_without_optuna_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(rb.InputError, match=r"robustbench-nas\[optuna\]"):
        rb.optimize("tpe", choices=[2], reward=sum)
