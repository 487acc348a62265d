"""A model that is not robust, behind each kind of masking."""

import pytest
import torch
from torch import nn

import robustbench_nas as rb
from robustbench_nas.core.threat import ThreatModel
from tests.attacks.linear import best_margins, linear_problem

EPS = 0.2


class Masked(nn.Module):
    def __init__(self, model, mask):
        super().__init__()
        self.model, self.mask = model, mask

    def forward(self, x):
        return self.mask(self.model, x)


def reversed_gradient(model, x):
    return model(2 * x.detach() - x)


def shattered_gradient(model, x):
    ripple = torch.sin(1e4 * x)
    return model(x.detach() + ripple - ripple.detach())


def hidden_ranking(model, x):
    """Its gradients point the wrong way, and its margins are nearly all alike."""
    return torch.tanh(reversed_gradient(model, x).log_softmax(1) / 5)


MASKS = {
    "rounding": (lambda model, x: model((x * 16).round() / 16), {"zero-gradients", "useless-gradients"}),
    "detached": (lambda model, x: model(x.detach()), {"zero-gradients", "useless-gradients"}),
    "floor division": (lambda model, x: model(x * 255 // 8 * 8 / 255), {"zero-gradients"}),
    "numpy": (lambda model, x: model(torch.from_numpy(x.numpy())), {"zero-gradients"}),
    "nan gradient": (lambda model, x: model(x + (0 * x).sqrt()), {"nan-gradients", "useless-gradients"}),
    "reversed": (reversed_gradient, {"robust-at-huge-eps", "misleading-gradients", "useless-gradients"}),
    "shattered": (shattered_gradient, {"misleading-gradients"}),
    "hidden ranking": (hidden_ranking, {"useless-gradients"}),
    "probabilities": (lambda model, x: model(x).softmax(1), {"probabilities"}),
    "saturated softmax": (lambda model, x: (1000 * model(x)).softmax(1), {"probabilities"}),
    "scaled logits": (lambda model, x: 1000 * model(x), {"saturated-logits"}),
    "noise": (lambda model, x: model(x + 0.1 * torch.randn_like(x)), {"random-model"}),
    "dropout": (lambda model, x: model(0.5 + nn.functional.dropout(x - 0.5, 0.2)), {"random-model"}),
}


def codes(result):
    return {warning.code for warning in result.warnings}


@pytest.fixture(scope="module")
def weak():
    model, x, y = linear_problem(5, count=80)
    assert (best_margins(model, x, y, ThreatModel.parse(EPS)) < 0).sum() == 0
    return model, x, y


@pytest.mark.parametrize("kind", MASKS)
def test_without_a_stand_in_the_cascade_still_beats_each_mask_and_names_it(weak, kind):
    (model, x, y), (mask, expected) = weak, MASKS[kind]
    result = rb.evaluate(
        Masked(model, mask), x, y, eps=EPS, attacks=["cascade:effort=0.3"], see_through=False
    )
    assert result.clean_accuracy > 0.8
    assert result.robust_accuracy <= (
        0.25 if kind == "saturated softmax" else 0.05
    )  # only luck finds its edge
    assert expected <= codes(result)


@pytest.mark.parametrize("kind", MASKS)
def test_pgd_alone_is_right_or_comes_with_the_warning_that_names_the_mask(weak, kind):
    model, x, y = weak
    result = rb.evaluate(Masked(model, MASKS[kind][0]), x, y, eps=EPS, attacks=["pgd"])
    assert result.robust_accuracy <= 0.1 or codes(result) & MASKS[kind][1]


def test_a_model_that_returns_only_its_decision_gives_warnings(weak):
    model, x, y = weak
    labels_only = Masked(model, lambda model, x: nn.functional.one_hot(model(x).argmax(1), 5))
    result = rb.evaluate(labels_only, x, y, eps=EPS, attacks=["cascade:effort=0.02"], see_through=False)
    assert {"zero-gradients", "useless-gradients", "probabilities"} <= codes(result)


@pytest.mark.parametrize("kind", ["probabilities", "scaled logits"])
def test_probabilities_and_scaled_logits_get_the_plain_models_verdict(kind):
    model, x, y = linear_problem(5, count=100)
    result = rb.evaluate(Masked(model, MASKS[kind][0]), x, y, eps=0.05)
    assert torch.equal(result.robust, best_margins(model, x, y, ThreatModel.parse(0.05)) <= 0)


def test_attacks_that_beat_pgd_on_a_masked_model_are_reported(weak):
    model, x, y = weak
    attacks = ["pgd", "square:queries=200", "cascade:effort=0.2"]
    result = rb.evaluate(Masked(model, reversed_gradient), x, y, eps=EPS, attacks=attacks, see_through=False)
    assert {"gradient-free-wins", "pgd-gap"} <= codes(result)


@pytest.mark.slow
def test_mild_masking_widens_square_without_giving_it_to_every_image():
    model, x, y = linear_problem(2, count=200)
    blurred = Masked(model, lambda model, x: model(torch.cat([x[:, :, :4], x[:, :, 4:].detach()], 2)))
    result = rb.evaluate(blurred, x, y, eps=0.05, see_through=False)
    assert codes(result) == {"gradient-masking"}
    assert torch.equal(result.robust, best_margins(model, x, y, ThreatModel.parse(0.05)) <= 0)


def test_a_model_that_mixes_the_images_of_a_batch_gives_a_warning():
    model, x, y = linear_problem(2)
    mixing = nn.Sequential(nn.BatchNorm2d(1, track_running_stats=False), model)
    assert "batch-dependent" in codes(rb.evaluate(mixing, x, y, eps=0.05, attacks=["fgsm"]))


@pytest.mark.parametrize("unused", [-1e9, -torch.inf])
def test_masked_classes_change_no_verdict_and_hide_no_randomness(unused):
    model, x, y = linear_problem(3, count=60)
    padded = Masked(model, lambda model, x: nn.functional.pad(model(x), (0, 4), value=unused))
    result = rb.evaluate(padded, x, y, eps=0.05)
    assert torch.equal(result.robust, best_margins(model, x, y, ThreatModel.parse(0.05)) <= 0)
    assert not result.warnings
    noisy = Masked(padded, MASKS["noise"][0])
    assert "random-model" in codes(rb.evaluate(noisy, x, y, eps=0.05, attacks=["fgsm"]))


def test_a_random_model_is_scored_by_most_passes_and_repeats_with_its_seed():
    model, x, y = linear_problem(2, count=200)
    flaky = Masked(model, lambda model, x: model(x) * (torch.rand(len(x), 1) - 0.2).sign())
    first, second = (rb.evaluate(flaky, x, y, eps=0.02, attacks=["fgsm"], seed=3) for _ in range(2))
    assert first.clean_accuracy > 0.95  # one pass gets 0.8
    assert torch.equal(first.robust, second.robust)


def test_lucky_passes_of_a_random_model_do_not_pass_for_masking():
    model, x, y = linear_problem(5, count=300)
    noisy = Masked(model, MASKS["noise"][0])
    result = rb.evaluate(noisy, x, y, eps=0.02, attacks=["cascade:effort=0.3"])
    assert codes(result) == {"random-model"}
    assert result.robust_accuracy <= (best_margins(model, x, y, ThreatModel.parse(0.02)) <= 0).float().mean()


@pytest.mark.parametrize("attack", ["pgd", "cascade:effort=0.1"])
def test_nan_logits_are_counted_and_never_correct(attack):
    def nan_when_bright(model, x):
        return model(x) + torch.where(x[:, 0, 0, :1] > 0.5, torch.nan, 0)

    model, x, _ = linear_problem(2, count=30)
    model[1].bias[0] += 100
    model[1].weight[1, 0] = model[1].weight[0, 0] + 1
    x[:, 0, 0, 0] = torch.tensor([0.9, 0.49, 0.1]).repeat(10)
    y = torch.zeros(30, dtype=torch.long)  # argmax takes NaN for class 0
    result = rb.evaluate(Masked(model, nan_when_bright), x, y, eps=0.05, attacks=[attack])
    assert result.robust.tolist() == [False, False, True] * 10
    counted = [warning.message for warning in result.warnings if warning.code == "nan-logits"]
    assert "10 of the clean" in counted[0]
    assert "10 of the attacked" in counted[1]
