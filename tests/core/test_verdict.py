import pytest
from hypothesis import given
from hypothesis import strategies as st

from robustbench_nas.core.results import Outcome, ResultWarning
from robustbench_nas.core.verdict import compare_outcomes, worst_case


def outcome(family, broken, *codes, images=1000):
    correct = Outcome.pack([index not in broken for index in range(images)])
    warnings = tuple(ResultWarning(code=code, message="") for code in codes)
    return Outcome(attack=family, family=family, images=images, correct=correct, warnings=warnings)


def codes(*outcomes):
    return [warning.code for warning in compare_outcomes(outcomes)]


PGD = outcome("iterative", range(100))


@pytest.mark.parametrize(
    ("family", "quiet", "loud", "code"),
    [
        ("gradient-free", 107, 108, "gradient-free-wins"),
        ("transfer", 110, 111, "transfer-wins"),
        ("one-step", 110, 111, "one-step-wins"),
        ("suite", 200, 201, "pgd-gap"),
    ],
)
def test_each_upset_has_its_threshold(family, quiet, loud, code):
    assert codes(PGD, outcome(family, range(quiet))) == []
    assert codes(PGD, outcome(family, range(loud))) == [code]


def test_a_lead_that_chance_explains_is_no_warning():
    assert codes(PGD, outcome("one-step", range(80, 200))) == []
    assert codes(outcome("iterative", [], images=10), outcome("one-step", [0, 1], images=10)) == []


def test_an_attack_that_cannot_reach_eps_is_no_yardstick():
    short, fgsm = outcome("iterative", range(10), "short-reach"), outcome("one-step", range(60))
    assert codes(short, fgsm) == codes(short, fgsm, PGD) == []


def test_one_strong_iterative_attack_is_enough():
    assert codes(outcome("iterative", range(5)), PGD, outcome("transfer", range(60))) == []


@given(st.lists(st.sets(st.integers(0, 19)), min_size=1, max_size=4))
def test_the_worst_case_keeps_the_images_that_nothing_broke(sets):
    mask = worst_case([outcome("other", broken, images=20) for broken in sets])
    assert {index for index in range(20) if not mask >> index & 1} == set().union(*sets)


def test_outcomes_on_unlike_images_are_not_combined():
    with pytest.raises(ValueError, match="same images"):
        worst_case([PGD, outcome("clean", [], images=10)])
