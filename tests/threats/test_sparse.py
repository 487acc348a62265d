"""L0 and patches, against exact answers."""

from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import robustbench_nas as rb

SHAPE = (3, 7, 9)
THREATS = [("l0", 1), ("l0", 4), ("patch", 1), ("patch", 2)]


def linear_problem(images=60, classes=4):
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 7 * 9, classes)).requires_grad_(False)
    model[1].weight.normal_()
    model[1].weight -= model[1].weight.mean(1, keepdim=True)
    # The images lean toward a class by all amounts, so that each budget breaks only some.
    lean = model[1].weight[torch.arange(images) % classes].sign() * torch.rand(images, 1) * 0.15
    x = (0.3 + 0.4 * torch.rand(images, 3 * 7 * 9) + lean).view(-1, *SHAPE)
    return model, x, model(x).argmax(1)


def exactly_robust(model, x, y, norm, eps):
    robust = []
    for image, label in zip(x, y, strict=True):
        slopes = (model[1].weight - model[1].weight[label]).view(-1, *SHAPE)
        gains = (slopes * ((slopes > 0).float() - image)).sum(1)
        if norm == "l0":
            most = gains.flatten(1).topk(eps).values.sum(1)
        else:
            places = product(range(SHAPE[1] - eps + 1), range(SHAPE[2] - eps + 1))
            most = torch.stack([gains[:, i : i + eps, j : j + eps].sum((1, 2)) for i, j in places]).amax(0)
        logits = model(image[None])[0]
        robust.append(bool((logits - logits[label] + most <= 0).all()))
    return robust


def is_allowed(x_adv, x, norm, eps):
    rows, columns = (x_adv != x).any(0).nonzero().T
    if norm == "l0" or not len(rows):
        return len(rows) <= eps
    return rows.max() - rows.min() < eps and columns.max() - columns.min() < eps


@pytest.mark.parametrize(("norm", "eps"), THREATS)
def test_the_cascade_gives_a_linear_models_exact_answer(norm, eps):
    model, x, y = linear_problem()
    result = rb.evaluate(model, x, y, norm=norm, eps=eps, attacks="cascade:effort=0.3")
    assert result.robust.tolist() == exactly_robust(model, x, y, norm, eps)
    assert 0 < result.robust_accuracy < 1 and not result.warnings
    assert all(is_allowed(*pair, norm, eps) for pair in zip(result.adversarial, x, strict=True))


@given(st.sampled_from(["l0", "patch"]), st.integers(0, 11), st.integers(0, 2**31))
def test_every_move_stays_within_the_threat(norm, eps, seed):
    generator, threat = rb.ImageGenerator(seed, torch.arange(4)), rb.ThreatModel.parse(eps, norm)
    x, noise, gradient = (generator.uniform(*SHAPE), 3 * generator.normal(*SHAPE), generator.normal(*SHAPE))
    sample = threat.sample(x, generator)
    proposal = threat.kind.propose(x, sample, threat, 2, generator.uniform(8))
    for x_adv in (sample, proposal, threat.project(noise, x), threat.step(sample, gradient, eps / 3, x)):
        assert all(is_allowed(*pair, norm, eps) for pair in zip(x_adv, x, strict=True))
        assert threat.allows(x_adv, x).all()
    assert torch.equal(threat.project(sample, x), sample)
    wider = threat.with_eps(eps + 1).project(noise, x)
    assert threat.allows(wider, x).tolist() == [
        is_allowed(*pair, norm, eps) for pair in zip(wider, x, strict=True)
    ]


@pytest.mark.parametrize(("norm", "eps"), [("l0", 4), ("patch", 2)])
@pytest.mark.slow
def test_a_model_without_gradients_is_still_attacked_and_flagged(norm, eps):
    model, x, y = linear_problem(20)
    bare = rb.evaluate(model, x, y, norm=norm, eps=eps, attacks="cascade:effort=0.1")
    model.register_forward_hook(lambda _, inputs, logits: logits.detach() + 0 * inputs[0].sum())
    found = rb.evaluate(model, x, y, norm=norm, eps=eps, attacks="cascade:effort=0.3", see_through=False)
    assert found.robust.sum() <= bare.robust.sum() + 2 < 20
    assert "useless-gradients" in [warning.code for warning in found.warnings]


@pytest.mark.slow
@pytest.mark.parametrize(("norm", "eps"), [("l0", 2), ("patch", 2)])
def test_pgd_training_buys_robustness(norm, eps):
    from sklearn.datasets import load_digits

    digits = load_digits()
    x, y = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)

    def accuracy(defense):
        threat, keys = {"norm": norm, "eps": eps}, {"train.epochs": 5, "train.held_out": 0}
        data = (x[:1500], y[:1500])
        model = rb.train(
            "lenet:width=0.25", dataset=data, defense=defense, set=keys, progress=False, **threat
        )
        return rb.evaluate(model, x[-100:], y[-100:], attacks="cascade:effort=0.2", **threat).robust_accuracy

    assert accuracy("pgd:steps=2") > accuracy("standard") + 0.08


def test_a_budget_must_be_whole():
    with pytest.raises(rb.InputError, match="whole number"):
        rb.ThreatModel.parse("8/255", "patch")
