"""Attacks and the examples of `methods`, in a loop of the user's own."""

from contextlib import nullcontext
from copy import deepcopy
from functools import partial

import pytest
import torch
from torch.nn import functional

import robustbench_nas as rb
from robustbench_nas import methods
from tests.attacks.linear import best_margins, generator_for, linear_problem
from tests.training.helpers import IMAGES, small_network

THREAT = rb.ThreatModel.parse(0.03)
X, Y = IMAGES.batch(torch.arange(24), "cpu"), IMAGES.labels[:24]


def pgd_examples(model, x, y, **options):
    return methods.pgd_examples(model, x, y, THREAT, generator_for(x), **options)


def trades_examples(model, x, _, **options):
    return methods.trades_examples(model, x, THREAT, generator_for(x), **options)


ATTACKS = {
    "object": lambda *given: rb.create_attack("pgd:steps=5", eps=0.03)(*given),
    "pgd_examples": pgd_examples,
    "in eval mode": partial(pgd_examples, mode="eval"),
    "trades_examples": trades_examples,
}


@pytest.mark.parametrize("name", ["fgsm", "bim", "pgd", "cw", "apgd-t:steps=5", "cascade"])
@pytest.mark.parametrize("context", [nullcontext, torch.no_grad, torch.inference_mode])
def test_on_a_linear_model_it_breaks_exactly_the_images_that_can_be_broken(name, context):
    model, x, y = linear_problem(2, count=200)
    with context():
        x_adv = rb.create_attack(name, eps=0.03)(model, x.clone(), y.clone())
    assert THREAT.allows(x_adv, x).all()
    assert torch.equal(model(x_adv).argmax(1) == y, best_margins(model, x, y, THREAT) <= 0)


@pytest.mark.parametrize("attack", ATTACKS.values(), ids=ATTACKS)
@pytest.mark.parametrize("is_training", [True, False])
def test_modes_statistics_and_gradients_stay_as_they_were(attack, is_training):
    model = small_network().train(is_training)
    model[1].eval()
    functional.cross_entropy(model(X), Y).backward()

    def state():
        values = [*model.parameters(), *(weight.grad for weight in model.parameters())]
        return deepcopy([values, model[1].running_mean]), [layer.training for layer in model.modules()]

    before = state()
    with torch.inference_mode():
        x_adv = attack(model, X.clone(), Y.clone())
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    functional.cross_entropy(model(x_adv), Y).backward()
    assert THREAT.size(x_adv - X).min() > 0.02


@pytest.mark.parametrize("attack", ATTACKS.values(), ids=ATTACKS)
def test_normalised_images_are_refused(attack):
    with pytest.raises(rb.InputError, match=r"must be in \[0, 1\]"):
        attack(small_network(), (X - 0.3) / 0.4, Y)


def test_a_misspelt_mode_is_refused():
    with pytest.raises(rb.InputError, match="eval"):
        pgd_examples(small_network(), X, Y, mode="evl")


def test_each_call_starts_elsewhere_and_the_seed_fixes_them_all():
    def two_calls(seed):
        attack = rb.create_attack("pgd:steps=1,step=0.001", eps=0.1, seed=seed)
        return torch.stack([attack(small_network(), X, Y) for _ in range(2)])

    first = two_calls(0)
    assert torch.equal(first, two_calls(0))
    assert not torch.equal(first[0], first[1])
    assert not torch.equal(first, two_calls(1))


def test_a_step_under_autocast_still_trains_every_weight():
    model = small_network()
    with torch.autocast("cpu", torch.bfloat16):
        x_adv = rb.create_attack("pgd", eps=0.1)(model, X, Y)
        loss = functional.cross_entropy(model(x_adv), Y)
    loss.backward()
    assert all(weight.grad is not None for weight in model.parameters())
