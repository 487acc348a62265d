from types import SimpleNamespace

import numpy as np
import pytest

from robustbench_nas.core.errors import PluginError
from robustbench_nas.strategies.driver import CheckedStrategy


def checked(**changes):
    members = {"trials": 3, "ask": lambda: (0, 1), "tell": lambda *_: None, "recommend": lambda: (1, 2)}
    return CheckedStrategy("mine", SimpleNamespace(**members | changes), [2, 3], 5)


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"trials": 6}, "`trials` is 6"),
        ({"trials": None}, "`trials` is None"),
        ({"tell": None}, "no method tell"),
        ({"ask": lambda: (0, 3)}, "gave 3 for decision 1"),
        ({"ask": lambda: (-1, 0)}, "gave -1 for decision 0"),
        ({"ask": lambda: (0.0, 1.0)}, "gave 0.0"),
        ({"recommend": lambda: None}, "not 2 indices"),
        ({"scores": lambda: [0.5]}, "one finite number"),
        ({"scores": lambda: [0.5, float("nan")]}, "one finite number"),
    ],
)
def test_a_broken_plugin_is_named(changes, fault):
    with pytest.raises(PluginError, match=f"'mine'.*{fault}"):
        strategy = checked(**changes)
        strategy.ask(), strategy.recommend(), strategy.scores()


def test_an_array_becomes_a_tuple_of_ints():
    choice = checked(ask=lambda: np.array([1, 2])).ask()
    assert repr(choice) == "(1, 2)"


def test_scores_fall_back_on_the_mean_reward_of_the_recommended_option():
    strategy = checked()
    for choice, reward in [((1, 0), 0.2), ((1, 2), 0.6), ((0, 2), 0.8)]:
        strategy.tell(choice, reward)
    assert strategy.scores() == pytest.approx([0.4, 0.7])
