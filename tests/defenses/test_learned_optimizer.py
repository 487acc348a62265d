import pytest
import torch
from torch import nn

from benchmarks.reference_models import load_reference
from robustbench_nas.attacks.learned.attacker import _scaled
from robustbench_nas.attacks.learned.rnn_optimizer import RNNOptimizer
from robustbench_nas.attacks.losses import cross_entropy
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.data.datasets import open_dataset, resolve_dataset
from robustbench_nas.defenses.adversarial import pgd_examples
from robustbench_nas.defenses.learned import RNNAdv


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_the_gradient_of_phi_equals_plain_autograd_through_the_classifier(norm):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(9, 7), nn.Tanh(), nn.Linear(7, 3)).double()
    optimizer, threat = RNNOptimizer(4).double(), ThreatModel.parse(0.15, norm)
    x, y = torch.rand(5, 1, 3, 3).double(), torch.randint(3, (5,))
    phi = list(optimizer.parameters())

    x_adv, state, objective = x, None, 0
    for t in range(1, 6):
        probe = x_adv.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(cross_entropy(model(probe), y).sum(), probe)
        direction, state = optimizer(_scaled(gradient, threat), x_adv - x, state)
        direction = direction if norm == "linf" else threat.steepest(direction)
        x_adv = threat.project(x_adv + 0.04 * direction, x)
        objective = objective + t * cross_entropy(model(x_adv), y).mean()
    expected = torch.autograd.grad(objective, phi)

    last, gain = optimizer.unroll(lambda z: cross_entropy(model(z), y), x, x, threat, steps=5, step=0.04)

    torch.testing.assert_close(last, x_adv.detach())
    for found, wanted in zip(torch.autograd.grad(gain, phi), expected, strict=True):
        assert wanted.abs().max() > 1e-6
        torch.testing.assert_close(found, wanted, rtol=1e-8, atol=1e-12)


def test_learning_repairs_an_optimizer_that_starts_by_descending():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 3))
    x, y, threat = torch.rand(32, 1, 4, 4), torch.randint(3, (32,)), ThreatModel.parse(0.2)
    defense = RNNAdv(steps=3, lr=0.05)
    defense.attacker.output_weights.data *= -0.2
    losses = [defense(model, x, y, threat, ImageGenerator(i, torch.arange(32))).item() for i in range(30)]
    x_pgd = pgd_examples(model, x, y, threat, ImageGenerator(0, torch.arange(32)), steps=3)
    clean, pgd = (cross_entropy(model(images), y).mean().item() for images in (x, x_pgd))
    assert losses[0] < clean
    assert losses[-1] - clean > 0.9 * (pgd - clean)


@pytest.mark.slow
def test_against_a_published_checkpoint_it_reaches_the_loss_of_pgd_10(data_dir):
    torch.manual_seed(0)
    model, threat, defense = load_reference("fast", data_dir), ThreatModel.parse(0.3), RNNAdv()
    mnist = open_dataset(resolve_dataset("mnist"), data_dir)

    def batch(split, rows):
        images = mnist.load(split)
        return images.batch(rows, "cpu"), images.labels[rows], threat, ImageGenerator(0, rows)

    for rows in torch.arange(6400).split(32):
        defense(model, *batch("train", rows))
    test = batch("test", torch.arange(1000))
    learned = defense(model, *test).item()
    pgd = cross_entropy(model(pgd_examples(model, *test, steps=10)), test[1]).mean().item()
    print(f"learned {learned:.4f}, PGD-10 {pgd:.4f}")
    assert learned >= 0.95 * pgd
