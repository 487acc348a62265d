"""Pooling and skip connections."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from robustbench_nas.ops.conv_bn import conv_bn
from robustbench_nas.ops.strided import subsampled
from robustbench_nas.runtime.contiguous import in_default_layout


def max_pool_3x3(channels: int, stride: int) -> nn.Module:
    """3x3 max pooling, then batch norm."""
    return nn.Sequential(nn.MaxPool2d(3, stride, 1), nn.BatchNorm2d(channels))


def avg_pool_3x3(channels: int, stride: int) -> nn.Module:
    """3x3 average pooling that ignores the padding, then batch norm."""
    return nn.Sequential(PaddedAvgPool(3, stride, 1, count_include_pad=False), nn.BatchNorm2d(channels))


def skip(channels: int, stride: int) -> nn.Module:
    """The identity; at stride 2, a factorised reduction."""
    return nn.Identity() if stride == 1 else FactorisedReduction(channels, channels)


class Zero(nn.Module):
    """The op none, which leaves an edge out."""

    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        return 0 * subsampled(x, self.stride)


def spatial_mean(x: Tensor) -> Tensor:
    """Global average pooling. In this order of axes its gradient is channels-last."""
    return x.permute(0, 2, 3, 1).mean((1, 2))


def grid_means(x: Tensor, side: int) -> Tensor:
    """The means over a grid of `side` x `side` cells, which overlap if they don't divide the image."""
    stride = [max(1, length // side) for length in x.shape[2:]]
    size = [max(1, length - (side - 1) * step) for length, step in zip(x.shape[2:], stride, strict=True)]
    return F.avg_pool2d(x, size, stride=stride).permute(0, 2, 3, 1).flatten(1)


class PaddedAvgPool(nn.AvgPool2d):
    """On CUDA, torch 2.11 gives a padded pool of channels-last input the wrong gradient."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(in_default_layout(input))


class FactorisedReduction(nn.Module):
    """ReLU, two 1x1 convs of stride 2 side by side, the second one pixel further down and right, then BN.

    The pair runs as one 2x2 conv with zeros in its kernel, which spares slicing and concatenating.
    """

    corners: Tensor

    def __init__(self, inputs: int, channels: int) -> None:
        super().__init__()
        self.weight = nn.Conv2d(inputs, channels, 1, bias=False).weight
        self.bn = nn.BatchNorm2d(channels)
        corners = torch.zeros(channels, 1, 2, 2)
        first = (channels + 1) // 2
        corners[:first, :, 0, 0] = corners[first:, :, 1, 1] = 1
        self.register_buffer("corners", corners, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(x)
        if x.shape[2] % 2 or x.shape[3] % 2:
            x = F.pad(x, [0, x.shape[3] % 2, 0, x.shape[2] % 2])
        return conv_bn(x, self.weight * self.corners, self.bn, stride=2)
