"""What an evaluation says of each image and class, under targets, several norms and random models."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import robustbench_nas as rb
from robustbench_nas.core.uncertainty import Sample
from tests.attacks.linear import linear_problem, true_distances


def nothing(model, x, y, threat, generator):
    return x


def test_images_predictions_and_breakers_agree_with_the_model():
    model, x, y = linear_problem(4)
    y[:5] = (y[:5] + 1) % 4
    result = rb.evaluate(model, x, y, eps=0.04, attacks=[nothing, "pgd:steps=1,step=0.01", "cascade"])
    assert torch.equal(model(result.adversarial).argmax(1), result.predictions)
    assert torch.equal(result.predictions == y, result.robust)
    assert rb.ThreatModel.parse(0.04).allows(result.adversarial, x).all()
    assert result.broken_by[:5] == ["clean"] * 5
    assert set(result.broken_by[5:]) == {"pgd:steps=1,step=0.01", "cascade", None}
    assert [name is None for name in result.broken_by] == result.robust.tolist()
    assert result.per_class == pytest.approx(
        {c: float(result.robust[y == c].float().mean()) for c in range(4)}
    )


def test_a_stream_gives_what_its_tensors_give_and_keeps_images_only_if_asked():
    model, x, y = linear_problem(2, count=1500, shape=(3, 32, 32))
    x[:700] = (255 * x[:700]).round() / 255
    loader, options = DataLoader(TensorDataset(x, y), 100), {"eps": 0.01, "attacks": "pgd:steps=2"}
    whole, streamed = rb.evaluate(model, x, y, **options), rb.evaluate(model, loader, **options)
    assert torch.equal(whole.predictions, streamed.predictions)
    assert streamed.adversarial is None
    assert rb.evaluate(model, x, y, keep_images=False, **options).adversarial is None
    kept = rb.evaluate(model, loader, keep_images=True, **options)
    assert torch.equal(model(kept.adversarial).argmax(1), kept.predictions)


PEAK_MEMORY = """
import resource, sys, torch, robustbench_nas as rb
class Noise(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ((torch.rand(3, 64, 64), 0) for _ in range(int(sys.argv[1])))
model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten(), torch.nn.Linear(12, 2))
model[2].bias.data[0] = 9
rb.evaluate(model, torch.utils.data.DataLoader(Noise(), 50), eps=0.01, attacks="fgsm")
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""


@pytest.mark.slow
def test_memory_is_flat_from_1000_to_10000_streamed_images():
    few, many = (
        float(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, n])) for n in ("1000", "10000")
    )
    assert many - few < 100  # The further images have 420 MB.


@pytest.mark.parametrize("targets", ["next", "random", 2])
def test_targeted_attacks_always_succeed_in_a_huge_ball_and_never_in_none(targets):
    model, x, y = linear_problem(3)
    assert rb.evaluate(model, x, y, eps=0.5, attacks="pgd", targets=targets).success_rate == {"pgd": 1.0}
    assert rb.evaluate(model, x, y, eps=0.0, attacks="pgd", targets=targets).success_rate == {"pgd": 0.0}


def test_the_targeted_success_rate_is_the_closed_form_one_if_a_third_class_never_wins():
    model, x, y = linear_problem(3)
    model[1].bias[2] = -1000
    y = model(x).argmax(1)
    truth = true_distances(model, x, y, "linf") < 0.05
    result = rb.evaluate(model, x, y, eps=0.05, targets=1 - y)
    assert result.success_rate["cascade"] == pytest.approx(float(truth.float().mean()))
    hopeless = rb.evaluate(model, x, y, eps=0.05, attacks="pgd", targets=2)
    assert hopeless.success_rate == {"pgd": 0}
    assert torch.equal(hopeless.robust, ~truth)  # A target never flatters the robust accuracy.


@pytest.mark.parametrize("targets", ["least", 3, -1, [0, 1], 1.5, True])
def test_bad_targets_are_refused(targets):
    with pytest.raises(rb.InputError, match="target"):
        rb.evaluate(*linear_problem(3, count=5), eps=0.1, attacks="fgsm", targets=targets)


def test_over_several_norms_an_image_must_survive_each():
    model, x, y = linear_problem(3)
    truth = {norm: true_distances(model, x, y, norm) for norm in ("linf", "l2", "l1")}
    eps = {norm: float(distances.quantile(0.5)) for norm, distances in truth.items()}
    result = rb.evaluate(model, x, y, eps=eps)
    assert result.attack_accuracy == {"cascade (linf)": 0.5, "cascade (l2)": 0.5, "cascade (l1)": 0.5}
    assert torch.equal(result.robust, torch.stack([truth[norm] > eps[norm] for norm in eps]).all(0))
    assert result.robust_accuracy < 0.5


class Noisy(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.gradient_passes = model, 0

    def forward(self, x):
        self.gradient_passes += len(x) * x.requires_grad
        return self.model(x + 0.3 * torch.randn_like(x))


def test_averaged_passes_are_what_an_attack_spends():
    model, x, y = linear_problem(3)
    spent = []

    def one_gradient(attacked, x, y, threat, generator):
        before = noisy.gradient_passes
        attacked(x.clone().requires_grad_())
        spent.append((noisy.gradient_passes - before) / len(x))
        return x

    for passes in (None, 3):
        noisy = Noisy(model)
        rb.evaluate(noisy, x, y, eps=0.1, attacks=[one_gradient], averaged_passes=passes)
    assert spent == [8, 3]
    with pytest.raises(rb.InputError, match="averaged passes"):
        rb.evaluate(noisy, x, y, eps=0.1, averaged_passes=0)


def test_a_random_models_interval_is_wider_by_about_its_spread_between_seeds():
    model, x, y = linear_problem(3, count=200)
    results = [rb.evaluate(Noisy(model), x, y, eps=0, attacks=[nothing], seed=seed) for seed in range(12)]
    spread = torch.tensor([result.robust_accuracy for result in results]).std()
    low, _ = results[0].interval
    plain, _ = Sample([2 ** int(results[0].robust.sum()) - 1], 200).interval()
    mean = results[0].robust_accuracy
    assert 0.5 * spread < ((mean - low) ** 2 - (mean - plain) ** 2) ** 0.5 / 1.96 < 2 * spread
