import numpy as np
import pytest

from robustbench_nas.strategies.bandits import UCBNAS, ABandit, UCBNASPruning


def feed(bandit, *trials):
    for option, reward in trials:
        bandit.tell((option,), reward)
    return bandit


FIRST = [(0, 0.50), (1, 0.52), (2, 0.51)]


def test_a_trace_worked_by_hand_follows_equations_3_to_7():
    bandit = feed(ABandit([3], None, 0, repeats=1), *FIRST)
    # N = 3 and every n = 1: the bonus is sqrt(2 ln 3) = 1.4823.
    assert bandit.lower_bounds()[0] == pytest.approx([48.5177, 50.5177, 49.5177], abs=1e-4)
    # Eq. 4 favours the worst: (1, e^-2, e^-1) / 1.5032.
    assert bandit.probabilities()[0] == pytest.approx([0.6652, 0.0900, 0.2447], abs=1e-4)

    # Eq. 5: m0 = 0.3·50 + 0.7·53 = 52.1. N = 4: the bonuses are sqrt(ln 4) = 1.1774 and 1.6651.
    feed(bandit, (0, 0.53))
    assert bandit.lower_bounds()[0] == pytest.approx([50.9226, 50.3349, 49.3349], abs=1e-4)
    assert bandit.probabilities()[0] == pytest.approx([0.1300, 0.2340, 0.6360], abs=1e-4)

    # m0 = 0.3·52.1 + 0.7·52 = 52.03, then 0.3·52.03 + 0.7·51 = 51.309.
    feed(bandit, (0, 0.52))
    assert bandit.alive.all()
    feed(bandit, (0, 0.51))
    # Eq. 6 at N = 6, n = (4, 1, 1): the bonuses are 0.9465 and 1.8930.
    assert bandit.upper_bounds()[0] == pytest.approx([52.2555, 53.8930, 52.8930], abs=1e-4)
    # Eq. 7 drops option 0, although option 2 has the lowest m and the lowest lower bound.
    assert bandit.alive[0].tolist() == [False, True, True]
    assert bandit.probabilities()[0] == pytest.approx([0, 0.2689, 0.7311], abs=1e-4)

    # The next round has K·T = 2 trials: m2 = 0.3·51 + 0.7·55 = 53.8 and m1 = 0.3·52 + 0.7·50 = 50.6.
    feed(bandit, (2, 0.55), (1, 0.50))
    assert bandit.upper_bounds()[0, 1:] == pytest.approx([52.0420, 55.2420], abs=1e-4)
    assert bandit.alive[0].tolist() == [False, False, True]
    assert (bandit.trials, bandit.recommend(), bandit.scores()) == (8, (2,), [pytest.approx(0.538)])


@pytest.mark.parametrize("factory", [UCBNAS, UCBNASPruning])
@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        # The bounds are 0, 2 and 1 above the lowest, with a standard deviation of sqrt(2/3).
        ("standardised", [0.0626, 0.7245, 0.2129]),
        ("softmax", [0.0900, 0.6652, 0.2447]),
        ("argmax", [0, 1, 0]),
    ],
)
def test_ucb_sampling_favours_the_best(factory, sampling, expected):
    bandit = feed(factory([3], None, 0, sampling=sampling), *FIRST)
    assert bandit.probabilities()[0] == pytest.approx(expected, abs=1e-4)


def test_samples_follow_the_probabilities():
    bandit = ABandit([3] * 1000, None, 0)
    for option, reward in FIRST:
        bandit.tell((option,) * 1000, reward)
    shares = np.bincount(np.ravel([bandit.ask() for _ in range(10)])) / 10_000
    assert shares == pytest.approx([0.6652, 0.0900, 0.2447], abs=0.015)


def test_options_change_the_bounds():
    bandit = feed(ABandit([3], None, 0, repeats=1, smoothing=0.5, reward_scale=1, reset_counts=True), *FIRST)
    feed(bandit, (0, 0.9), (0, 0.9), (1, 0.62))
    # As a fraction the reward is drowned: the most pulled option goes, though it is the best.
    assert bandit.alive[0].tolist() == [False, True, True]
    # Counts start again from N = 2 and n = 1: the bonus is sqrt(2 ln 2) = 1.1774.
    assert bandit.upper_bounds()[0, 1:] == pytest.approx([0.57 + 1.1774, 0.51 + 1.1774], abs=1e-4)


@pytest.mark.parametrize("factory", [ABandit, UCBNASPruning])
def test_every_option_is_tried_first_and_pruned_ones_never_again(factory):
    choices = [5, 5, 3, 1]
    bandit, rng, asked = factory(choices, None, 1), np.random.default_rng(0), []
    for _ in range(bandit.trials):
        asked.append(bandit.ask())
        assert bandit.alive[range(4), asked[-1]].all()
        bandit.tell(asked[-1], rng.random())
    first = np.transpose(asked[:5]).tolist()
    assert [set(column) for column in first] == [set(range(options)) for options in choices]
    assert first[0] != first[1]
    assert np.argwhere(bandit.alive).tolist() == [list(pair) for pair in enumerate(bandit.recommend())]


def test_ucbnas_never_prunes_and_ends_on_the_highest_mean():
    bandit = feed(UCBNAS([3], None, 0, repeats=1), *FIRST, *[(2, 0.53)] * 6)
    assert bandit.alive.all()
    assert bandit.upper_bounds()[0].argmax() == 1
    assert bandit.recommend() == (2,)


def test_ties_do_not_favour_the_first_option():
    bandit = ABandit([4] * 200, None, 0)
    for _ in range(bandit.trials):
        bandit.tell(bandit.ask(), 0.5)
    assert np.bincount(bandit.recommend()).min() > 30
