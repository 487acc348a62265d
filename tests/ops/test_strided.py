"""Without the rewrite, these convolutions abort the process on CPUs with AVX2."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from robustbench_nas.data.built_in.downloads import CIFAR10
from robustbench_nas.ops.building import build_op
from robustbench_nas.ops.conv_bn import ConvBN
from tests.models.helpers import built, register


def pointwise(channels, stride):
    return nn.Conv2d(channels, channels, 1, stride, bias=False)


class OwnConv(nn.Conv2d):
    pass


def with_shortcut(info, *, own: bool = False):
    shortcut = (OwnConv if own else nn.Conv2d)(4, info.classes, 1, stride=2)
    return nn.Sequential(nn.Conv2d(3, 4, 3), shortcut, nn.MaxPool2d(15), nn.Flatten())


@pytest.mark.parametrize("size", [8, 7])
def test_narrow_strided_kernels_get_the_right_gradient(monkeypatch, size):
    register(monkeypatch, "ops", "mine", pointwise)
    x = torch.randn(4, 3, size, size).to(memory_format=torch.channels_last)
    for op in (build_op("mine", 3, 2), ConvBN(3, 3, 1, stride=2).eval()):
        weight = next(op.parameters())
        outputs = op(x), F.conv2d(x.double(), weight.double(), stride=2)
        ours, plain = (torch.autograd.grad(output.sin().mean(), weight) for output in outputs)
        torch.testing.assert_close(ours, plain)


@pytest.mark.parametrize("own", [False, True])
def test_a_model_that_cannot_be_rewritten_keeps_its_layout(monkeypatch, own):
    register(monkeypatch, "models", "mine", with_shortcut)
    model = built(f"mine:own={own}", CIFAR10.info)
    assert model.model[0].weight.is_contiguous() == own
    model(torch.rand(4, 3, 32, 32)).sum().backward()
    assert model.model[1].weight.grad.isfinite().all()
