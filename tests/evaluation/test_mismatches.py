"""Each usual mistake is named, and its hint works."""

import ast
import re

import pytest
import torch
from torch import nn

import robustbench_nas as rb
from benchmarks.disguises import Disguised
from robustbench_nas.core.results import ResultWarning
from tests.attacks.linear import linear_problem


@pytest.fixture(scope="module")
def problem():
    return linear_problem(10, count=120, shape=(3, 6, 6))


def judged(model, x, y, **options):
    result = rb.evaluate(model, x, y, eps=0.01, attacks=["fgsm"], **options)
    return result.clean_accuracy, {warning.code: warning.message for warning in result.warnings}


def test_labels_that_are_off_by_one(problem):
    model, x, y = problem
    assert "Add 1 to the labels" in judged(model, x[y > 0], y[y > 0] - 1)[1]["near-chance"]


def test_labels_in_another_order_are_put_right_by_the_advice(problem):
    model, x, y = problem
    mixed = (3 * y + 5) % 10
    message = judged(model, x, mixed)[1]["near-chance"]
    changes = {int(old): int(new) for old, new in re.findall(r"(\d+) to (\d+)", message)}
    assert [changes.get(label, label) for label in mixed.tolist()] == y.tolist()


def test_bgr_images(problem):
    model, x, y = problem
    assert "images.flip(1)" in "".join(judged(model, x.flip(1), y)[1].values())


@pytest.mark.parametrize(("mean", "std"), [(0.5, 0.5), (0, 1 / 255)])
def test_a_missing_normalisation_is_put_right_by_the_advice(problem, mean, std):
    linear, x, y = problem
    model = Disguised(linear, lambda model, x: model(x * std + mean))
    (message,) = (
        text for code, text in judged(model, x, y)[1].items() if code in ("near-chance", "mismatched-input")
    )
    advice = {key: ast.literal_eval(value) for key, value in re.findall(r"(mean|std)=(\[.*?\])", message)}
    assert judged(model, x, y, **advice)[0] == 1


def test_a_normalisation_that_the_model_repeats(problem):
    linear, x, _ = problem
    model = Disguised(linear, lambda model, x: model((x - 0.3) / 0.8))
    assert (
        "Leave mean and std out"
        in judged(model, x, model(x).argmax(1), mean=0.3, std=0.8)[1]["normalised-twice"]
    )
    assert judged(model, x, model((x - 0.3) / 0.8).argmax(1), mean=0.3, std=0.8) == (1, {})


def test_untrained_weights(problem):
    _, x, y = problem
    torch.manual_seed(0)
    assert (
        "weights are trained"
        in judged(nn.Sequential(nn.Flatten(), nn.Linear(108, 10)), x, y)[1]["near-chance"]
    )


def test_a_model_that_is_merely_weak_gives_no_warning(problem):
    model, x, y = problem
    noise = torch.randint(10, y.shape, generator=torch.Generator().manual_seed(0))
    assert judged(model, x, torch.where(torch.arange(len(y)) % 2 == 0, y, noise))[1] == {}


def test_the_loaders_warnings_are_reported(problem):
    model, x, y = problem
    loaded = nn.Sequential(model)
    loaded.rbnas_warnings = [ResultWarning(code="two-sets", message="One was judged.")]
    assert judged(loaded, x, y, mean=0, std=1)[1] == {"two-sets": "One was judged."}
