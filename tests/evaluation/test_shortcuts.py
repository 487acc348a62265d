"""What makes an evaluation fast changes no verdict."""

import pytest
import torch
from torch import nn

import robustbench_nas as rb
from benchmarks.disguises import Disguised
from robustbench_nas.attacks.gradient import BIM
from robustbench_nas.core.errors import DeviceError
from robustbench_nas.evaluation.fast_copy import fast_copy
from robustbench_nas.ops.denoise import Denoise
from tests.attacks.linear import linear_problem
from tests.device.faults import padded_pooling, wrong_kernel
from tests.device.simulated import simulated


def network():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AvgPool2d(3, 1, 1), nn.Conv2d(8, 8, 1, 2)]
    model = nn.Sequential(*layers, nn.BatchNorm2d(8, momentum=1), nn.Flatten(), nn.Linear(72, 4))
    x = torch.rand(40, 3, 8, 8)
    model(x)
    return model.eval().requires_grad_(False), x, model(x).argmax(1)


def copy_of(model, x):
    return fast_copy(model, x[:4], lambda module: module)


def is_channels_last(model):
    return not next(layer for layer in model.modules() if isinstance(layer, nn.Conv2d)).weight.is_contiguous()


def test_the_copy_has_no_batch_norm_and_the_same_logits():
    model, x, _ = network()
    twin = copy_of(model, x)
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in twin.modules())
    assert is_channels_last(twin)
    assert not is_channels_last(model)
    torch.testing.assert_close(twin(x), model(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", [2, 6])
def test_denoising_is_folded_too(size):
    torch.manual_seed(0)
    model = nn.Sequential(Denoise(8, 1), nn.Flatten()).eval().requires_grad_(False)
    for values in (*model.parameters(), model[0].bn.running_mean, model[0].bn.running_var):
        values.uniform_(0.5, 2)
    x = torch.rand(4, 8, size, size)
    twin = copy_of(model, x)
    assert type(twin[0]) is not Denoise
    torch.testing.assert_close(twin(x), model(x))


def test_a_model_that_calls_view_keeps_its_layout():
    model, x, _ = network()
    viewing = Disguised(model, lambda model, x: model[-1](model[:-2](x).view(len(x), -1)))
    assert not is_channels_last(copy_of(viewing, x))


def test_a_norm_is_not_folded_where_that_would_change_the_model():
    def tapped(model, x):
        features = model[0](x)
        return model[2:](model[1](features) + features)

    model, x, _ = network()
    assert isinstance(copy_of(Disguised(model, tapped), x).model[1], nn.BatchNorm2d)


def test_attacks_run_on_the_copy_and_the_model_gives_the_same_verdicts():
    class Plain:
        needs_the_original = True

        def __call__(self, model, *rest):
            return BIM(steps=20)(nn.Sequential(model), *rest)

    model, x, y = network()
    seen = []
    model.register_forward_pre_hook(
        lambda own, inputs: seen.append(len(inputs[0]) * inputs[0].requires_grad * (own is model))
    )
    fast = rb.evaluate(model, x, y, eps=0.08, attacks=["bim:steps=20"])
    assert 0 < sum(seen) < 3 * len(x)  # The probes take these, and the attack would take 20 for each.
    assert 0.1 < fast.robust_accuracy < 0.9
    assert torch.equal(fast.robust, rb.evaluate(model, x, y, eps=0.08, attacks=[Plain()]).robust)


def test_a_sound_model_costs_little_beyond_its_attack():
    model, x, y = linear_problem(2, count=32)
    passes = []
    model.register_forward_pre_hook(lambda _, inputs: passes.append(len(inputs[0]) * inputs[0].requires_grad))
    assert rb.evaluate(model, x, y, eps=1e-4, attacks=["pgd"]).robust_accuracy == 1
    assert sum(passes) <= (1.05 * 20 + 2) * len(x)  # Each probed image has two gradients checked.


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_a_gpu_gives_the_cpus_verdicts_and_meets_no_fault_of_layout(kind):
    model, x, y = network()
    masked = Disguised(model, lambda model, x: model(x.clamp(0, 1)).softmax(1))
    options = {"eps": 0.01, "attacks": ["bim:steps=8", "cascade:effort=0.01"]}
    with simulated(kind, faults=[padded_pooling]):
        found = rb.evaluate(masked, x, y, device=kind, **options)
    assert (
        found.attack_accuracy["bim:steps=8"]
        == rb.evaluate(masked, x, y, **options).attack_accuracy["bim:steps=8"]
    )


def test_a_device_with_a_wrong_kernel_judges_nothing():
    model, x, y = network()
    with simulated("cuda", faults=[wrong_kernel("convolution_backward")]), pytest.raises(DeviceError):
        rb.evaluate(model, x, y, eps=0.01, attacks=["fgsm"], device="cuda")
