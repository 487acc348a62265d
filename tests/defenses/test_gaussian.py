"""Training for smoothing: its loss, its checks, and its rows in a grid."""

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, kl_divergence

import robustbench_nas as rb
from robustbench_nas.core.results import Epoch
from robustbench_nas.data.images import TensorImages
from robustbench_nas.defenses.gaussian import Gaussian
from robustbench_nas.training.loop.history import History
from robustbench_nas.training.validation.smoothed import held_out_check
from tests.attacks.linear import generator_for, linear_problem
from tests.evaluation.test_smoothing import EPS, SIGMA, at_distances

L2 = rb.ThreatModel.parse(EPS, "l2")
GRID = {"dataset": "digits", "norm": "l2", "eps": 0.25, "test_images": 20, "models": ["lenet:width=0.1"]}
GRID |= {"defenses": ["gaussian"], "ranking_attack": "fgsm", "train": {"epochs": 3, "held_out": 30}}


@pytest.mark.parametrize("consistency", [0, 7])
def test_the_loss_is_that_of_jeong_and_shin(consistency):
    (model, x, y), seen = linear_problem(3), []
    model.register_forward_hook(lambda _, inputs, logits: seen.append((inputs[0] - x, logits)))
    loss = Gaussian(sigma=0.4, consistency=consistency, copies=3)(model, x, y, L2, generator_for(x))
    noise, logits = (torch.stack(column) for column in zip(*seen, strict=True))
    each, mean = Categorical(logits=logits), Categorical(logits.softmax(2).mean(0))
    extra = consistency * kl_divergence(mean, each).mean() + 0.5 * mean.entropy().mean()
    assert float(loss) == pytest.approx(float(-each.log_prob(y).mean() + bool(consistency) * extra), rel=1e-3)
    assert (float(noise.std()), float(noise.mean())) == pytest.approx((0.4, 0), abs=0.02)
    assert not torch.equal(noise[0], noise[1])


def test_the_held_out_check_estimates_the_certified_accuracy():
    model, x, y = at_distances(-0.1, 0.04, 0.04, 0.3)
    options = {"batch_size": 4, "seed": 0, "device": torch.device("cpu")}
    check = held_out_check(TensorImages(x, y), L2.smoothed(SIGMA), **options)
    assert (check.answers(model).accuracy, check.accuracy(model, pgd_steps=1)) == (0.75, 0.25)


def test_the_epoch_that_proves_the_most_is_the_best():
    epochs = [Epoch(loss=1, clean=0.9, robust=0.7), Epoch(loss=1, clean=0.95, robust=0.4)]
    assert History(adversarial=False, smoothed=True, epochs=epochs).best == 1


class OnlyUnderNoise(nn.Module):
    """It is useless on the 8-bit images of a dataset, as a network that has never seen one may be."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 10)

    def forward(self, x):
        return self.layer(x.flatten(1)) * (x.flatten(1).diff() != 0).all(1, keepdim=True)


def test_a_training_is_checked_under_its_noise_and_gives_no_false_alarm(tmp_path):
    grid = GRID | {"models": [OnlyUnderNoise], "sigma": 0.2, "train": {"epochs": 3, "recover": True}}
    (row,) = rb.bench(grid, out=tmp_path, workers=1, progress=False).leaderboard[0].rows
    assert row.clean.mean >= row.worst_case.mean >= row.certified.mean > 0.3
    assert not [warning.code for warning in row.warnings if warning.code.startswith("training")]
    assert '"sigma":0.2' in next(tmp_path.glob("stages/train-*/spec.json")).read_text()


@pytest.mark.slow
@pytest.mark.figures
def test_candidates_and_sweeps_of_sigma(tmp_path):
    table = {"sweep": [0.15, 0.25], "sweep_name": "sigma", "sigma": "{x}"}
    grid = GRID | {"candidates": {"defense": {"consistency": [0, 5]}}, "tables": {"noise": table}}
    report = rb.bench(grid, out=tmp_path, workers=1, progress=False)
    assert [ranking.setting.threat.smoothing.sigma for ranking in report.leaderboard] == [0.15, 0.25]
    for row in report.tables[0].rows:
        proved = {name: found.robust for name, found in row.selection.candidates.items()}
        assert proved[row.selection.winner] == max(proved.values()) > 0.3
    assert {file.stem for file in tmp_path.rglob("sweep-*")} == {"sweep-noise-1"}


@pytest.mark.parametrize(
    "keys", [{"norm": "linf"}, {"sigma": -1}, {"sigma": 0}, {"sigma": 0.2, "test_norm": "l1", "test_eps": 1}]
)
def test_a_grid_refuses_another_norm_or_a_bad_sigma(tmp_path, keys):
    with pytest.raises(rb.InputError, match="sigma"):
        rb.bench(GRID | keys, out=tmp_path, progress=False)
    assert not list(tmp_path.glob("stages/*"))
