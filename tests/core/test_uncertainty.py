import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from robustbench_nas.core.results import Outcome
from robustbench_nas.core.uncertainty import Sample, t_critical
from tests.reporting.runs import span


def sample(correct):
    return Sample([int(Outcome.pack(seed.tolist()), 16) for seed in correct], correct.shape[1])


@pytest.mark.parametrize("freedom", [1, 2, 3, 4, 9, 30, 499])
def test_critical_values_are_students(freedom):
    assert t_critical(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=1e-9)


@pytest.mark.parametrize(("correct", "images"), [(0, 1), (1, 1), (0, 50), (50, 50), (797, 1000)])
def test_one_seed_gets_wilsons_interval(correct, images):
    expected = stats.binomtest(correct, images).proportion_ci(method="wilson")
    assert Sample([span(correct)], images).interval() == pytest.approx(
        (expected.low, expected.high), abs=1e-12
    )


def test_more_seeds_do_not_count_as_more_images():
    assert Sample([span(80)] * 5, 100).interval() == pytest.approx(Sample([span(80)], 100).interval())


def test_with_many_images_the_interval_is_students_over_seeds():
    images, shares = 10**6, [0.5, 0.6, 0.64]
    expected = stats.t.interval(0.95, 2, np.mean(shares), stats.sem(shares))
    masks = [(1 << round(share * images)) - 1 for share in shares]
    assert Sample(masks, images).interval() == pytest.approx(expected, abs=1e-4)


def test_one_seed_each_is_mcnemars_test():
    for only_first in range(30):
        for only_second in range(1, 30):
            first = Sample([span(40 + only_first)], 100)
            second = Sample([span(40) | span(70, 70 + only_second)], 100)
            statistic = max(0, abs(only_first - only_second) - 1) ** 2 / (only_first + only_second)
            assert first.differs_from(second) == (stats.chi2.sf(statistic, 1) < 0.05)


seeds = st.lists(st.integers(0, 2**40 - 1), min_size=1, max_size=7)


@given(seeds, seeds)
def test_bit_arithmetic_equals_the_formula_on_arrays(first, second):
    # Half of the images lean one way, so that both verdicts occur.
    first = [mask | span(20) for mask in first]
    a, b = (np.array([[mask >> i & 1 for i in range(40)] for mask in masks]) for masks in (first, second))
    difference = a.mean(0) - b.mean(0)
    margins = [stats.norm.ppf(0.975) * np.linalg.norm(difference) / 40]
    margins += [stats.t.ppf(0.975, len(x) - 1) * stats.sem(x.mean(1)) for x in (a, b) if len(x) > 1]
    expected = abs(difference.mean()) - 1 / 40 > np.linalg.norm(margins)
    assert sample(a).differs_from(sample(b)) == sample(b).differs_from(sample(a)) == expected


@pytest.mark.parametrize(("seed_count", "seed_effect"), [(2, 0.5), (3, 0.0), (3, 0.5), (10, 0.2)])
def test_error_rates_hold_when_both_images_and_seeds_vary(seed_count, seed_effect):
    stream = np.random.default_rng(0)
    truth = stats.norm.cdf(1 / np.sqrt(1 + 0.3**2 + seed_effect**2))
    covered = told_apart = 0
    for _ in range(400):
        ease = 1 + stream.normal(size=200)
        luck = stream.normal(0, seed_effect, (2, seed_count, 1)) + stream.normal(0, 0.3, (2, seed_count, 200))
        first, twin = map(sample, ease + luck > 0)
        low, high = first.interval()
        covered += low <= truth <= high
        told_apart += first.differs_from(twin)
    assert covered >= 0.93 * 400
    assert told_apart <= 0.06 * 400
