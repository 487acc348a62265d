import copy
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from robustbench_nas.core.errors import DeviceError
from robustbench_nas.runtime.self_check import collected_self_checks, proven
from tests.device.faults import padded_pooling, rounding, tf32, wrong_kernel
from tests.device.simulated import simulated

CUDA = torch.device("cuda")
X = torch.rand(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def network(*middle):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), *middle
    return (
        nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 5)).to(memory_format=torch.channels_last).eval()
    )


def uncopyable(*middle):
    model = network(*middle)
    model.lock = threading.Lock()
    return model


def gradient(model, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(model(x).square().sum(), x)[0].cpu()


def outcome(model, *faults, training=False, x=X):
    with simulated(faults=faults), collected_self_checks() as checks, proven(model.cuda(), x, CUDA, training):
        return checks[0]


def test_the_cpu_needs_no_proof():
    with collected_self_checks() as checks, proven(Apply(None), X, torch.device("cpu")):
        assert checks == []


def test_a_sound_device_agrees_in_logits_and_both_gradients():
    check = outcome(network(), rounding(), training=True)
    assert set(check.gaps) == {"logits", "input gradients", "weight gradients"}
    assert all(0 < gap < 1e-4 for gap in check.gaps.values())
    assert not check.avoided


@pytest.mark.parametrize("build", [network, uncopyable])
@pytest.mark.parametrize("pool", [nn.AvgPool2d(3, 1, 1), Apply(lambda x: F.avg_pool2d(x, 3, 1, 1))])
def test_a_fault_of_the_layout_is_avoided_until_the_block_ends(build, pool):
    model = build(pool)
    expected = gradient(model, X)
    with simulated(faults=[padded_pooling]), collected_self_checks() as checks:
        with proven(model.cuda(), X, CUDA):
            torch.testing.assert_close(gradient(model, X.cuda()), expected)
        assert not torch.allclose(gradient(model, X.cuda()), expected, atol=1e-4)
    assert "avg_pool2d in layer '3'" in checks[0].avoided[0]


def test_a_kernel_that_fails_in_one_layout_is_avoided():
    model, mps = network(), torch.device("mps")
    expected = gradient(model, X)
    with simulated("mps"), proven(model.to(mps), X, mps):
        torch.testing.assert_close(gradient(model, X.to(mps)), expected)


@pytest.mark.parametrize(
    ("kernel", "named"),
    [
        ("convolution", r"conv2d in layer '0' \(Conv2d\) gives a result"),
        ("convolution_backward", r"conv2d in layer '0' \(Conv2d\) gives a gradient"),
        ("native_batch_norm_backward", "layer '1'"),
        ("threshold_backward", "layer '2'"),
    ],
)
@pytest.mark.parametrize("change", [lambda t: 1.05 * t, lambda t: t * torch.nan])
def test_any_other_fault_stops_the_work_and_names_the_layer(kernel, named, change):
    with pytest.raises(DeviceError, match=named):
        outcome(network(nn.Dropout()), wrong_kernel(kernel, change), training=True)


def test_a_call_that_writes_to_its_input_cannot_be_given_a_copy_instead():
    with pytest.raises(DeviceError, match="layer '2'"):
        outcome(network(nn.Dropout()), wrong_kernel("relu_", only_channels_last=True), training=True)


def test_weight_gradients_matter_only_in_training():
    def fault(name, args, result):
        if name == "convolution_backward" and result[1] is not None:
            result[1].neg_()

    assert not outcome(network(), fault).avoided
    with pytest.raises(DeviceError, match="layer '0'"):
        outcome(network(), fault, training=True)


def test_a_fault_inside_a_hand_written_backward_is_caught_in_the_whole_network():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, gradient: -2 * gradient.neg())

    with pytest.raises(DeviceError, match="input gradients of Sequential are 50% off"):
        outcome(network(Apply(Double.apply)), wrong_kernel("neg"))


@pytest.mark.parametrize(
    "middle",
    [
        nn.Dropout(),
        Apply(lambda x: x + torch.randn_like(x)),
        Apply(lambda x: x * (torch.rand((), device=x.device) < 0.5)),
        Apply(lambda x: torch.from_numpy(x.detach().cpu().numpy()).to(x.device)),
        Apply(lambda x: x.bfloat16().softmax(1).float()),
        Apply(lambda x: (x * 8).round()),
        nn.MaxPool2d(3, 1, 1),
        Apply(
            lambda x: x * torch.rand(8, generator=torch.Generator(x.device).manual_seed(0), device=x.device)
        ),
    ],
)
def test_random_coarse_and_undifferentiable_models_raise_no_alarm(middle):
    assert not outcome(network(middle), rounding(), tf32(), training=True, x=X.round()).avoided


def test_a_device_may_break_ties_in_its_own_way():
    def takes_the_last_of_equals(name, args, result):
        if name == "max" and len(args) > 1:
            x, dim = args[:2]
            result[1].copy_(x.shape[dim] - 1 - x.flip(dim).argmax(dim, keepdim=True))

    model = network(Apply(lambda x: x + x.max(1, keepdim=True).values))
    assert outcome(model, takes_the_last_of_equals, training=True).gaps["input gradients"] < 1e-4


@pytest.mark.slow
def test_a_deep_untrained_network_that_magnifies_rounding_raises_no_alarm():
    torch.manual_seed(2)
    block = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 1, 1))
    check = outcome(network(*(copy.deepcopy(block) for _ in range(60))), rounding(1e-5), training=True)
    assert check.gaps["input gradients"] > 0.1
    assert not check.avoided


@pytest.mark.parametrize("build", [network, uncopyable])
def test_the_model_and_the_generators_are_left_as_they_were(build):
    with simulated():
        model = build(nn.Dropout()).cuda()

        def state():
            return [
                *copy.deepcopy(model.state_dict()).values(),
                torch.get_rng_state(),
                torch.cuda.get_rng_state(),
            ]

        before = state()
        with proven(model, X, CUDA, training=True):
            assert all(map(torch.equal, before, state()))
    assert not any(module.training for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_plain_tensor_attribute_is_named_and_the_hint_works():
    class Shift(nn.Module):
        def forward(self, x):
            return x - self.mean

    plain, cured = Shift(), Shift()
    plain.mean = torch.ones(4, 1, 1)
    cured.register_buffer("mean", plain.mean, persistent=False)
    with pytest.raises(DeviceError, match=r"'3\.mean' is a plain attribute.*register_buffer"):
        outcome(network(plain))
    assert outcome(network(cured)).gaps
