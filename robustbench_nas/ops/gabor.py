"""The learnable Gabor filter."""

import math

import torch
from torch import Tensor, nn

from robustbench_nas.ops.conv_bn import conv_bn
from robustbench_nas.ops.residual import ResidualOp


class Gabor(ResidualOp):
    """x + BN(filter(x)), with a learnable 3x3 Gabor kernel for each output channel."""

    def __init__(self, channels: int, stride: int) -> None:
        super().__init__(channels, stride)
        # The first three parameters pass through sigmoids. Orientations start spread around the circle.
        self.orientation = nn.Parameter(torch.rand(channels).logit(eps=0.01))
        self.spread = nn.Parameter(torch.rand(channels))
        self.wavelength = nn.Parameter(torch.rand(channels))
        self.aspect = nn.Parameter(torch.ones(channels))
        self.phase = nn.Parameter(0.02 * torch.randn(channels))

    def kernels(self) -> Tensor:
        """The filters, in the shape (channels, 1, 3, 3)."""
        theta = 2 * math.pi * self.orientation.sigmoid().view(-1, 1, 1, 1)
        sigma = 0.1 + 0.4 * self.spread.sigmoid().view_as(theta)
        wavelength = 0.001 + 0.999 * self.wavelength.sigmoid().view_as(theta)
        column = torch.arange(-1, 2, dtype=theta.dtype, device=theta.device)
        row = column[:, None]
        cos, sin = theta.cos(), theta.sin()
        along, across = column * cos + row * sin, row * cos - column * sin
        envelope = torch.exp(-(along**2 + (self.aspect.view_as(theta) * across) ** 2) / (2 * sigma**2))
        return envelope * torch.cos(2 * math.pi * along / wavelength + self.phase.view_as(theta))

    def branch(self, x: Tensor) -> Tensor:
        # All input channels share the kernel, so their sum is filtered once.
        # With one channel, only the kernel's strides tell the convolution which layout to answer in.
        kernels = self.kernels().to(memory_format=torch.channels_last)
        return conv_bn(x.sum(1, keepdim=True), kernels, self.bn, padding=1)
