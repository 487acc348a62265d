"""An op for rbnas to search over."""

from torch import nn


def smooth_conv(channels: int, stride: int) -> nn.Module:
    """A 3x3 convolution behind SiLU, whose gradient is smoother than ReLU's."""
    convolution = nn.Conv2d(channels, channels, 3, stride, padding=1, bias=False)
    return nn.Sequential(nn.SiLU(), convolution, nn.BatchNorm2d(channels))
