import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from benchmarks.speed.plain_ops import copy_weights, plain_op
from robustbench_nas.core.errors import InputError, PluginError
from robustbench_nas.core.genotype import PAPER_OPS
from robustbench_nas.ops.basic import grid_means
from robustbench_nas.ops.building import build_op
from robustbench_nas.ops.conv_bn import ConvBN
from robustbench_nas.ops.denoise import non_local_means
from robustbench_nas.plugins.registry import BUILT_IN, available
from tests.models.helpers import disturbed, register

BUILT_IN_OPS = [name for name, plugins in available("ops").items() if plugins[0].provider == BUILT_IN]
C = 6
PARAMETERS = {
    "max3": 2 * C,
    "avg3": 2 * C,
    "skip": 0,
    "dil3": 9 * C * C + 2 * C,
    "dil5": 25 * C * C + 2 * C,
    "sep3": 9 * C + 9 * C * C + 4 * C,
    "sep5": 25 * C + 25 * C * C + 4 * C,
    "gabor": 7 * C,
    "denoise": 2 * C,
    "denoise-conv": C * C + 2 * C,
    "darts-dil3": 9 * C + C * C + 2 * C,
    "darts-dil5": 25 * C + C * C + 2 * C,
    "darts-sep3": 2 * (9 * C + C * C + 2 * C),
    "darts-sep5": 2 * (25 * C + C * C + 2 * C),
    "darts-sep7": 2 * (49 * C + C * C + 2 * C),
    "none": 0,
}


@pytest.mark.parametrize("name", BUILT_IN_OPS)
def test_parameter_count(name):
    assert sum(weight.numel() for weight in build_op(name, C, 1).parameters()) == PARAMETERS[name]


@given(st.integers(1, 5), st.integers(1, 9), st.integers(1, 9), st.sampled_from([1, 2]))
def test_every_op_gives_the_rounded_up_size_and_leaves_its_input_alone(channels, height, width, stride):
    x = torch.randn(2, channels, height, width)
    before = x.clone()
    for name in BUILT_IN_OPS:
        output = build_op(name, channels, stride)(x)
        assert output.shape == (2, channels, math.ceil(height / stride), math.ceil(width / stride)), name
    assert torch.equal(x, before)


@pytest.mark.parametrize("name", PAPER_OPS)
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("size", [(8, 6), (7, 4), (2, 2)])
@pytest.mark.parametrize("training", [True, False])
def test_values_and_gradients_equal_the_plain_form(name, stride, size, training):
    ours = disturbed(build_op(name, C, stride)).double().to(memory_format=torch.channels_last)
    plain = plain_op(name, C, stride).double()
    copy_weights(ours, plain)
    x = torch.randn(3, C, *size, dtype=torch.float64)
    results = []
    for op, layout in ((ours, torch.channels_last), (plain, torch.contiguous_format)):
        point = x.to(memory_format=layout, copy=True).requires_grad_()
        output = op.train(training)(point)
        results.append(
            [output, *torch.autograd.grad(output.sin().sum(), [point, *op.parameters()]), *op.buffers()]
        )
    if name == "skip" and stride == 2:
        results[0] = [value for value in results[0] if value is not ours.corners]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", BUILT_IN_OPS)
@pytest.mark.parametrize("stride", [1, 2])
def test_values_and_gradients_stay_channels_last(name, stride):
    op = build_op(name, 8, stride).to(memory_format=torch.channels_last)
    x = torch.randn(2, 8, 6, 6).to(memory_format=torch.channels_last).requires_grad_()
    output = op(x)
    (gradient,) = torch.autograd.grad(output, x, torch.randn_like(output))
    assert output.is_contiguous(memory_format=torch.channels_last)
    assert gradient.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("name", ["gabor", "denoise", "denoise-conv"])
def test_residual_ops_start_as_the_identity(name):
    x = torch.randn(2, C, 5, 5)
    assert torch.equal(build_op(name, C, 1)(x), x)


def test_a_gabor_kernel_worked_by_hand():
    gabor = build_op("gabor", 1, 1)
    with torch.no_grad():
        gabor.orientation.fill_(math.log(1 / 3))  # θ = π/2, so the wave runs down the rows
        gabor.spread.fill_(30)  # σ = 0.5
        gabor.wavelength.fill_(30)  # λ = 1
        gabor.aspect.fill_(0.5)
        gabor.phase.fill_(math.pi / 3)
    expected = [
        [0.5 * math.exp(-2 * (row**2 + 0.25 * column**2)) for column in (-1, 0, 1)] for row in (-1, 0, 1)
    ]
    torch.testing.assert_close(gabor.kernels()[0, 0], torch.tensor(expected))


def test_the_denoising_product_stays_in_fp32_under_autocast():
    x = torch.randn(2, 4, 5, 5).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        product = non_local_means(x)
    assert torch.equal(product, non_local_means(x.float()))


def test_the_denoising_product_has_second_derivatives():
    x = torch.randn(1, 2, 2, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(non_local_means, x)


def test_batch_norm_is_folded_only_in_eval_mode_with_running_statistics(monkeypatch):
    pair, calls = disturbed(ConvBN(3, 4, 3)), []
    forward = pair.bn.forward
    monkeypatch.setattr(pair.bn, "forward", lambda x: calls.append(1) or forward(x))
    x = torch.randn(2, 3, 5, 5)
    folded = pair.eval()(x)
    assert not calls
    torch.testing.assert_close(folded, pair.bn(pair.conv(x)))
    pair.bn.running_mean = pair.bn.running_var = None
    torch.testing.assert_close(pair(x), pair.bn(pair.conv(x)))
    assert len(calls) == 3


def crashing(channels, stride):
    raise ZeroDivisionError("oops")


def not_a_module(channels, stride):
    return torch.relu


def with_options(channels, stride, *, kernel: int = 1):
    return nn.Conv2d(channels, channels, kernel, stride, kernel // 2)


def test_an_op_name_may_carry_options(monkeypatch):
    register(monkeypatch, "ops", "mine", with_options)
    assert build_op("mine:kernel=5", 4, 1).kernel_size == (5, 5)


@pytest.mark.parametrize(("factory", "message"), [(crashing, "oops"), (not_a_module, "nn.Module")])
def test_a_failing_plugin_is_named(monkeypatch, factory, message):
    register(monkeypatch, "ops", "mine", factory)
    with pytest.raises(PluginError, match=f"'mine'.*{message}"):
        build_op("mine", 4, 1)


def test_a_misspelt_op_gets_a_suggestion():
    with pytest.raises(InputError, match="gabor"):
        build_op("gabr", 4, 1)


def test_every_op_runs_on_meta_tensors_which_the_estimate_counts_with():
    for name in available("ops"):
        with torch.device("meta"):
            assert build_op(name, 4, 2).eval()(torch.zeros(2, 4, 8, 8)).shape == (2, 4, 4, 4)


@given(st.integers(1, 4), st.integers(4, 12), st.integers(4, 12))
def test_a_grid_of_means_misses_no_pixel_and_is_torchs_where_it_divides_the_image(side, height, width):
    x = torch.rand(2, 3, height, width, requires_grad=True)
    means = grid_means(x, side)
    assert means.shape == (2, 3 * side**2)
    assert torch.autograd.grad(means.sum(), x)[0].all()
    if height % side == width % side == 0:
        torch.testing.assert_close(means, nn.AdaptiveAvgPool2d(side)(x).permute(0, 2, 3, 1).flatten(1))
