import json

import numpy as np
import pytest
import torch
from torch import nn

import robustbench_nas as rb
from robustbench_nas.attacks.losses import cross_entropy
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.defenses.adversarial import NoisyFGSM, PGDTraining
from robustbench_nas.defenses.learned import L2LDA
from robustbench_nas.defenses.matrix_estimation import MatrixEstimation
from tests.command import rbnas

THREAT = ThreatModel.parse(0.1)


def generator(seed=0):
    return ImageGenerator(seed, torch.arange(32))


@pytest.fixture
def problem():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(30, 2))
    return model, torch.full((32, 1, 6, 5), 0.5), torch.randint(2, (32,))


def test_with_every_pixel_kept_the_estimate_is_numpys_truncated_svd():
    x = torch.rand(2, 3, 6, 5, generator=torch.Generator().manual_seed(0))
    left, values, right = np.linalg.svd(np.hstack(2 * x[1].numpy() - 1))
    expected = (np.clip(left[:, :3] * values[:3] @ right[:3], -1, 1) + 1) / 2
    assert np.hstack(MatrixEstimation(1, 1, 0.5)(x)[1].numpy()) == pytest.approx(expected, abs=1e-5)


def test_the_estimate_drops_about_half_the_pixels_and_passes_gradients_through():
    torch.manual_seed(0)
    x = torch.full((200, 1, 10, 10), 0.7, requires_grad=True)
    estimate = MatrixEstimation(0.4, 0.6, 1.0).eval()(x)
    assert ((estimate - 0.5).abs() < 1e-4).float().mean() == pytest.approx(0.5, abs=0.02)
    assert estimate.mean().item() == pytest.approx(0.7, abs=0.01)
    upstream = torch.randn_like(x)
    assert torch.equal(torch.autograd.grad(estimate, x, upstream)[0], upstream)


def test_me_net_has_the_papers_size_and_stays_a_part_of_the_saved_model(tmp_path):
    assert sum(weight.numel() for weight in rb.create_model("lenet5", dataset="mnist").parameters()) == 61_470
    short = [f"--set=train.{key}" for key in ("epochs=1", "epoch_images=16", "held_out=8", "check_steps=1")]
    data = ["--dataset", "digits", "--eps", "0.1"]
    file = rbnas(
        "train", "lenet5", *data, "--defense", "me-net:steps=1", "--out", tmp_path, *short
    ).out.strip()
    for model in ([file], ["lenet5", "--weights", file]):
        result = json.loads(rbnas("evaluate", *model, *data, "--limit", 8, "--attack", "fgsm", "--json").out)
        assert "random-model" in [warning["code"] for warning in result["warnings"]]


def test_n_fgsm_steps_uphill_from_noise_of_twice_eps_and_is_not_projected(problem):
    (model, x, y), seen = problem, []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    NoisyFGSM()(model, x, y, THREAT, generator())
    noisy, attacked = seen
    uphill = (model[1].weight[1 - y] - model[1].weight[y]).sign().view_as(x)
    assert (noisy - x).abs().max() == pytest.approx(0.2, abs=0.005)
    torch.testing.assert_close(attacked, noisy + 0.1 * uphill)


@pytest.mark.parametrize(("mode", "expected"), [("train", [True] * 3), ("eval", [False, False, True])])
def test_the_mode_is_that_of_the_attack_alone(problem, mode, expected):
    (model, x, y), modes = problem, []
    model.register_forward_pre_hook(lambda module, _: modes.append(module.training))
    PGDTraining(steps=2, mode=mode)(model, x, y, THREAT, generator())
    assert modes == expected


def test_l2lda_learns_to_attack_and_its_diversity_term_parts_the_attacks(problem):
    model, x, y = problem

    def after_learning(diversity):
        torch.manual_seed(0)
        defense = L2LDA(steps=2, width=4, lr=0.02, diversity=diversity)
        defense.attacker.exit.bias.data.fill_(-4)  # It starts by lowering every pixel.
        losses = [defense(model, x, y, THREAT, generator(seed)).item() for seed in range(40)]
        ends = [
            defense.attacker.unroll(
                lambda z: cross_entropy(model(z), y),
                x,
                y,
                THREAT,
                generator(seed),
                steps=2,
                step=0.1,
                diversity=0,
            )[0]
            for seed in (0, 1)
        ]
        return losses, (ends[0] - ends[1]).abs().mean()

    (losses, alike), (_, apart) = after_learning(0), after_learning(100)
    worst = PGDTraining(steps=10)(model, x, y, THREAT, generator()).item()
    assert worst - losses[-1] < 0.2 * (worst - losses[0])
    assert apart > max(0.01, 5 * alike)
