"""The network of the recipe `fast`, which is shaped for robust accuracy per second of training."""

from itertools import pairwise
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.values import Positive, Whole
from robustbench_nas.ops.basic import grid_means

_WIDTHS = (64, 128, 192)
_LOGIT_SCALE = 0.3
_NORM_MOMENTUM = 0.2  # A training may be only a few hundred steps long.
# A lower image can shrink to two rows, where oneDNN's 3-D convolution gives wrong weight gradients in bf16.
_LEAST_HEIGHT_SIDE_BY_SIDE = 24


def fastnet(
    info: DataInfo,
    *,
    width: Annotated[Positive, Field(le=16)] = 1.0,
    blocks: Annotated[Whole, Field(le=16)] = 1,
) -> nn.Module:
    """A small SiLU network: a stem of stride 2, then two pooled stages with `blocks` residual layers each."""
    widths = [max(8, 16 * round(width * channels / 16)) for channels in _WIDTHS]
    layers: list[nn.Module] = [nn.Conv2d(info.channels, widths[0], 6, stride=2, padding=2), nn.SiLU()]
    side = min(info.height, info.width) // 2
    for inputs, outputs in pairwise(widths):
        # Pooling before the activation would be cheaper, but costs about 2 points of robustness.
        if side >= 4:
            layers.append(nn.AvgPool2d(2))
            side //= 2
        layers += _layer(inputs, outputs)
        layers += (_Residual(*_layer(outputs, outputs)) for _ in range(blocks))
    return FastNet(nn.Sequential(*layers), nn.Linear(4 * widths[-1], info.classes))


def _layer(inputs: int, outputs: int) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return [conv, nn.BatchNorm2d(outputs, momentum=_NORM_MOMENTUM), nn.SiLU()]


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class FastNet(nn.Module):
    def __init__(self, body: nn.Sequential, head: nn.Linear) -> None:
        super().__init__()
        self.body, self.head = body, head

    def forward(self, x: Tensor) -> Tensor:
        fits = x.shape[2] % 2 == x.shape[3] % 2 == 0 and x.shape[2] >= _LEAST_HEIGHT_SIDE_BY_SIDE
        in_16_bits = x.is_cpu and torch.is_autocast_enabled("cpu")
        features = side_by_side(self.body, x) if in_16_bits and fits else self.body(x)
        return _LOGIT_SCALE * self.head(grid_means(features, 2))


def side_by_side(body: nn.Sequential, x: Tensor) -> Tensor:
    """`body(x)`, computed with the batch as the innermost side of one image.

    A CPU's matrix units get their length from an image's rows, and rows of 4 or 8 pixels leave them mostly
    idle. Laid out so, the weights' gradients take a quarter of the time or less.
    """
    (count, channels, height, width), stem = x.shape, body[0]
    assert isinstance(stem, nn.Conv2d)
    x = x.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else x
    # A stride of 2 over the image is a stride of 1 over its patches of 2 x 2.
    patches = F.pixel_unshuffle(x, 2).reshape(count * 4 * channels, -1).T.contiguous()
    joined = patches.view(1, height // 2, width // 2 * count, 4 * channels).permute(0, 3, 1, 2)
    joined = _convolved(joined, F.pixel_unshuffle(stem.weight, 2), stem.bias, count)
    for layer in list(body)[1:]:
        joined = _applied(layer, joined, count)
    # This order of reshaping also hands the gradient back in the layers' own layout.
    apart = joined.permute(0, 2, 3, 1).reshape(joined.shape[2], -1, count, joined.shape[1])
    return apart.permute(2, 0, 1, 3).contiguous().permute(0, 3, 1, 2)


def _applied(layer: nn.Module, x: Tensor, count: int) -> Tensor:
    """`x` has the shape (1, channels, height, width * count)."""
    if isinstance(layer, nn.Conv2d):
        return _convolved(x, layer.weight, layer.bias, count)
    if isinstance(layer, nn.AvgPool2d):
        channels, height = x.shape[1:3]
        wide = x.permute(0, 2, 3, 1).reshape(1, height, -1, count * channels).permute(0, 3, 1, 2)
        return layer(wide).permute(0, 2, 3, 1).reshape(1, height // 2, -1, channels).permute(0, 3, 1, 2)
    if isinstance(layer, _Residual):
        conv, norm, activation = layer
        return x + activation(norm(_applied(conv, x, count)))
    return layer(x)


def _convolved(x: Tensor, weight: Tensor, bias: Tensor | None, count: int) -> Tensor:
    channels, height = x.shape[1:3]
    deep = x.permute(0, 2, 3, 1).reshape(1, height, -1, count, channels).permute(0, 4, 1, 2, 3)
    deep = F.conv3d(deep, weight[..., None], bias, padding=(1, 1, 0))
    return deep.permute(0, 2, 3, 4, 1).reshape(1, height, -1, len(weight)).permute(0, 3, 1, 2)
