"""The nine ops in plain PyTorch, as the paper writes them.

They are the baseline of the benchmarks, and the reference of the tests. Each holds its weights in the
order that rbnas's op does, so that `copy_weights` can make the two the same function.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def plain_op(name: str, channels: int, stride: int) -> nn.Module:
    def conv(kernel: int, stride: int, dilation: int = 1, groups: int = 1) -> list[nn.Module]:
        padding = dilation * (kernel // 2)
        layer = nn.Conv2d(channels, channels, kernel, stride, padding, dilation, groups, bias=False)
        return [nn.ReLU(), layer, nn.BatchNorm2d(channels)]

    match name:
        case "max3":
            return nn.Sequential(nn.MaxPool2d(3, stride, 1), nn.BatchNorm2d(channels))
        case "avg3":
            return nn.Sequential(
                nn.AvgPool2d(3, stride, 1, count_include_pad=False), nn.BatchNorm2d(channels)
            )
        case "skip":
            return nn.Identity() if stride == 1 else FactorisedReduction(channels)
        case "dil3" | "dil5":
            return nn.Sequential(*conv(int(name[-1]), stride, dilation=2))
        case "sep3" | "sep5":
            return nn.Sequential(*conv(int(name[-1]), stride, groups=channels), *conv(int(name[-1]), 1))
    return {"gabor": Gabor, "denoise": Denoise}[name](channels, stride)


def copy_weights(source: nn.Module, target: nn.Module) -> None:
    """By position, not by name. The target keeps its own memory layout."""
    for old, new in zip(target.state_dict().values(), source.state_dict().values(), strict=True):
        old.copy_(new)


class FactorisedReduction(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(channels, channels, 1, 1))
        self.bn = nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(x)
        shifted = F.pad(x, [0, 1, 0, 1])[:, :, 1:, 1:]
        first, second = self.weight.chunk(2)
        return self.bn(torch.cat([F.conv2d(x, first, stride=2), F.conv2d(shifted, second, stride=2)], 1))


class Gabor(nn.Module):
    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        for name in ("theta", "sigma", "wavelength", "gamma", "psi"):
            self.register_parameter(name, nn.Parameter(torch.rand(channels)))
        self.bn = nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        theta, sigma, wavelength, gamma, psi = (p[:, None, None] for p in self.parameters(recurse=False))
        theta, sigma = 2 * math.pi * theta.sigmoid(), 0.1 + 0.4 * sigma.sigmoid()
        wavelength = 0.001 + 0.999 * wavelength.sigmoid()
        v, u = torch.meshgrid(
            *[torch.linspace(-1, 1, 3, dtype=theta.dtype, device=x.device)] * 2, indexing="ij"
        )
        u, v = u * theta.cos() + v * theta.sin(), -u * theta.sin() + v * theta.cos()
        envelope = torch.exp(-(u**2 + gamma**2 * v**2) / (2 * sigma**2))
        kernel = envelope * torch.cos(2 * math.pi * u / wavelength + psi)
        filtered = F.conv2d(x, kernel[:, None].repeat(1, x.shape[1], 1, 1), padding=1)
        return _resized(x + self.bn(filtered), self.stride)


class Denoise(nn.Module):
    """Each position becomes the sum of all positions, weighted by their dot products with it."""

    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        self.stride, self.cheap_order = stride, False
        self.bn = nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        columns = x.flatten(2)
        means = (columns @ columns.mT) @ columns if self.cheap_order else columns @ (columns.mT @ columns)
        return _resized(x + self.bn(means.view_as(x) / x[0].numel()), self.stride)


def _resized(x: Tensor, stride: int) -> Tensor:
    return x if stride == 1 else F.interpolate(x, [math.ceil(n / 2) for n in x.shape[2:]], mode="bilinear")
