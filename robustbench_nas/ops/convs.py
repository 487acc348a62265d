"""Dilated and separable convolutions, as ABanditNAS's release has them and as DARTS has them."""

from torch import Tensor, nn

from robustbench_nas.ops.conv_bn import ConvBN
from robustbench_nas.ops.strided import subsampled


def dilated_3x3(channels: int, stride: int) -> nn.Module:
    """ReLU, a dense 3x3 conv with dilation 2, batch norm."""
    return _dilated(channels, 3, stride)


def dilated_5x5(channels: int, stride: int) -> nn.Module:
    """ReLU, a dense 5x5 conv with dilation 2, batch norm."""
    return _dilated(channels, 5, stride)


def separable_3x3(channels: int, stride: int) -> nn.Module:
    """A depthwise and a dense 3x3 conv, each between ReLU and batch norm."""
    return _separable(channels, 3, stride)


def separable_5x5(channels: int, stride: int) -> nn.Module:
    """A depthwise and a dense 5x5 conv, each between ReLU and batch norm."""
    return _separable(channels, 5, stride)


def darts_dilated_3x3(channels: int, stride: int) -> nn.Module:
    """DARTS's dilated conv: ReLU, depthwise 3x3 with dilation 2, 1x1, batch norm."""
    return _darts_unit(channels, 3, stride, dilation=2)


def darts_dilated_5x5(channels: int, stride: int) -> nn.Module:
    """DARTS's dilated conv: ReLU, depthwise 5x5 with dilation 2, 1x1, batch norm."""
    return _darts_unit(channels, 5, stride, dilation=2)


def darts_separable_3x3(channels: int, stride: int) -> nn.Module:
    """DARTS's separable conv: ReLU, depthwise 3x3, 1x1, batch norm, twice."""
    return nn.Sequential(_darts_unit(channels, 3, stride), _darts_unit(channels, 3, 1))


def darts_separable_5x5(channels: int, stride: int) -> nn.Module:
    """DARTS's separable conv: ReLU, depthwise 5x5, 1x1, batch norm, twice."""
    return nn.Sequential(_darts_unit(channels, 5, stride), _darts_unit(channels, 5, 1))


def darts_separable_7x7(channels: int, stride: int) -> nn.Module:
    """DARTS's separable conv: ReLU, depthwise 7x7, 1x1, batch norm, twice."""
    return nn.Sequential(_darts_unit(channels, 7, stride), _darts_unit(channels, 7, 1))


def _dilated(channels: int, kernel: int, stride: int) -> nn.Module:
    if stride == 2:
        # With dilation 2 as well, the kernel only ever meets even rows and columns.
        return nn.Sequential(_ReLUOfEvenPixels(), ConvBN(channels, channels, kernel))
    return nn.Sequential(nn.ReLU(), ConvBN(channels, channels, kernel, dilation=2))


def _separable(channels: int, kernel: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.ReLU(),
        ConvBN(channels, channels, kernel, stride=stride, groups=channels),
        nn.ReLU(inplace=True),
        ConvBN(channels, channels, kernel),
    )


def _darts_unit(channels: int, kernel: int, stride: int, dilation: int = 1) -> nn.Module:
    padding = dilation * (kernel // 2)
    depthwise = nn.Conv2d(channels, channels, kernel, stride, padding, dilation, channels, bias=False)
    return nn.Sequential(nn.ReLU(), depthwise, ConvBN(channels, channels, 1))


class _ReLUOfEvenPixels(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return subsampled(x, 2).relu()
