from types import SimpleNamespace

import pytest

from robustbench_nas.execution.forecast import Forecast


@pytest.fixture
def clock():
    return SimpleNamespace(now=0.0)


def spend(forecast, clock, key, seconds, share=1.0):
    clock.now += seconds
    forecast.advance(key, share)


def test_each_kind_is_calibrated_by_itself(clock):
    forecast = Forecast({"train-a": 10, "train-b": 20, "attack-a": 1, "attack-b": 3}, 1, lambda: clock.now)
    assert forecast.seconds_left() is None
    forecast.start("train-a", resumed=False)
    spend(forecast, clock, "train-a", 100)
    assert forecast.seconds_left() == pytest.approx(200 + 40)
    forecast.start("attack-a", resumed=False)
    spend(forecast, clock, "attack-a", 2)
    assert forecast.seconds_left() == pytest.approx(200 + 6)
    forecast.drop("train-b")
    assert forecast.seconds_left() == pytest.approx(6)


def test_work_done_before_a_resume_does_not_flatter_the_pace(clock):
    forecast = Forecast({"train-a": 1}, 1, lambda: clock.now)
    forecast.start("train-a", resumed=True)
    spend(forecast, clock, "train-a", 1, share=0.7)
    assert forecast.seconds_left() is None
    spend(forecast, clock, "train-a", 60, share=0.8)
    assert forecast.seconds_left() == pytest.approx(120)


@pytest.mark.parametrize(("waiting", "expected"), [(0, 90), (10, 1090 / 4)])
def test_workers_share_the_work_but_not_one_stage(clock, waiting, expected):
    forecast = Forecast({f"train-{index}": 1 for index in range(1 + waiting)}, 4, lambda: clock.now)
    forecast.start("train-0", resumed=False)
    spend(forecast, clock, "train-0", 10, share=0.1)
    assert forecast.seconds_left() == pytest.approx(expected)


def test_the_time_of_a_trial_sets_the_pace_of_the_search_that_asked_for_it(clock):
    forecast = Forecast({"search-a": 4, "train-a": 1}, 1, lambda: clock.now)
    forecast.start("train-a", resumed=False)
    spend(forecast, clock, "train-a", 1)
    forecast.add("trial-a", "search-a")
    forecast.start("trial-a", resumed=False)
    spend(forecast, clock, "trial-a", 10)
    forecast.start("search-a", resumed=False)
    spend(forecast, clock, "search-a", 0, share=0.25)
    assert forecast.seconds_left() == pytest.approx(30)
