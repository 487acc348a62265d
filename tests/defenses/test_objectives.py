import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.defenses.mart import MART
from robustbench_nas.defenses.trades import trades_loss
from robustbench_nas.plugins.components import create, resolve
from robustbench_nas.plugins.registry import available


def batch(classes):
    torch.manual_seed(0)
    return 0.3 + 0.4 * torch.rand(16, 1, 4, 4), torch.randint(classes, (16,))


def loss_of(name, model, x, y, threat):
    defense = create("defenses", resolve("defenses", name))
    if name == "ibp":  # Its first step only learns how wide the intervals are.
        defense(model, x, y, threat, None)
    return defense(model, x, y, threat, ImageGenerator(0, torch.arange(16)))


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("name", ["pgd:steps=40", "rnn-adv:steps=40", "fgsm-rs:step_ratio=1000"])
def test_on_a_linear_model_the_loss_is_the_closed_form_worst_case(name, norm):
    x, y = batch(2)
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 2))
    logits, gap = model(x), model[1].weight[1] - model[1].weight[0]
    margin = (logits[:, 1] - logits[:, 0]) * (2 * y - 1)
    worst = functional.softplus(0.2 * gap.norm(1 if norm == "linf" else 2) - margin).mean()
    # The RNN's tanh bends an L2 step a little.
    tolerance = 0.02 if (name[:3], norm) == ("rnn", "l2") else 1e-3
    loss = loss_of(name, model, x, y, ThreatModel.parse(0.2, norm))
    assert loss.item() == pytest.approx(worst.item(), rel=tolerance)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(
    "name", [name for name in available("defenses") if name not in ("n-fgsm", "gaussian")]
)
def test_every_defense_stays_in_the_ball_and_leaves_the_model_ready_to_train(name, norm):
    x, y = batch(3)
    threat, seen = ThreatModel.parse(0.1, norm), []
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Tanh(), nn.Flatten(), nn.Linear(8, 3))
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    loss = loss_of(name, model, x, y, threat)
    assert all(threat.allows(images, x[: len(images)]).all() for images in seen)
    assert all(module.training for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert (loss > functional.cross_entropy(model(x), y) + 1e-4) == (name != "standard")


def test_trades_uses_the_divergence_of_adversarial_from_clean():
    clean, adversarial = torch.tensor([[0.9, 0.1]]), torch.tensor([[0.5, 0.5]])
    expected = -clean[0, 0].log() + 6 * (clean * (clean / adversarial).log()).sum()
    assert trades_loss(torch.log, clean, adversarial, torch.tensor([0]), 6).item() == pytest.approx(
        expected.item()
    )


@pytest.mark.parametrize(("label", "rival"), [(0, 0.5), (1, 0.3), (2, 0.5)])
def test_marts_loss_is_the_papers(label, rival):
    clean, adversarial = [0.7, 0.2, 0.1], [0.3, 0.5, 0.2]
    kl = sum(p * math.log(p / q) for p, q in zip(clean, adversarial, strict=True))
    expected = -math.log(adversarial[label]) - math.log(1 - rival) + 5 * kl * (1 - clean[label])
    for y in (torch.tensor([label]), torch.eye(3)[[label]]):
        loss = MART().training_loss(torch.log, torch.tensor([clean]), torch.tensor([adversarial]), y)
        assert loss.item() == pytest.approx(expected)


def test_marts_gradient_is_finite_when_the_model_is_sure_and_wrong():
    logits = torch.tensor([[0.0, 200.0]], requires_grad=True)
    MART().training_loss(nn.Identity(), logits, logits, torch.tensor([0])).backward()
    assert logits.grad.tolist() == [[-2, 2]]


@pytest.mark.parametrize(("options", "on_the_edge"), [("", 1), (":clip_start=false", 0.625)])
def test_only_an_unclipped_start_lets_fgsm_end_inside_the_ball_on_black_pixels(options, on_the_edge):
    # A step of 1.25 eps upwards reaches the edge from any start above -0.25 eps.
    seen, model = [], lambda x: seen.append(x) or x.mean((1, 2, 3))[:, None] * torch.arange(2)
    x, y = torch.zeros(16, 1, 16, 16), torch.zeros(16, dtype=torch.int64)
    loss_of(f"fgsm-rs{options}", model, x, y, ThreatModel.parse(0.3))
    assert (seen[1] == 0.3).float().mean().item() == pytest.approx(on_the_edge, abs=0.02)
