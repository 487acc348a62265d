"""A first layer that thresholds single pixels, which robust MNIST networks otherwise learn slowly."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from robustbench_nas.core.errors import InputError

# In standard deviations above the mean. On MNIST under attack at eps 0.3, they are the values 0.35 and 0.7.
_LOWEST, _HIGHEST = 0.5, 1.7


@contextmanager
def threshold_stem(model: nn.Module) -> Iterator[None]:
    """Each filter of the first convolution reads one pixel, and stays so. Its batch norm learns a threshold.

    Madry et al. 2018 found such filters in their robust MNIST network, at the end of a long training.
    """
    conv, norm = _stem(model)
    pixels = _pixels_of_a_step(conv)
    if conv.out_channels < len(pixels):
        raise InputError(
            f"train.threshold_stem needs a filter for each of the {len(pixels)} values that the first "
            f"convolution passes in a step, but it has {conv.out_channels}. Widen the network."
        )
    filters = torch.arange(conv.out_channels)
    levels = torch.linspace(_LOWEST, _HIGHEST, math.ceil(conv.out_channels / len(pixels)))
    with torch.no_grad():
        conv.weight.zero_()[filters, *pixels[filters % len(pixels)].T] = 1
        norm.bias.copy_(-levels[filters // len(pixels)])
    was_trained = conv.weight.requires_grad
    conv.weight.requires_grad_(False)
    try:
        yield
    finally:
        conv.weight.requires_grad_(was_trained)


def _stem(model: nn.Module) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
    layers = [layer for layer in model.modules() if list(layer.parameters(recurse=False))]
    match layers:
        case [nn.Conv2d(groups=1) as conv, nn.BatchNorm2d() as norm, *_]:
            if norm.num_features == conv.out_channels:
                return conv, norm
    raise InputError(
        "train.threshold_stem needs a network that begins with a convolution and its batch norm. "
        "Set it to false for this one."
    )


def _pixels_of_a_step(conv: nn.Conv2d) -> torch.Tensor:
    """Channel, row and column in the kernel of the pixels that tile the image at the convolution's stride."""
    spans = []
    for size, stride in zip(conv.kernel_size, conv.stride, strict=True):
        first = max(0, min(size // 2, size - stride))
        spans.append(torch.arange(first, min(first + stride, size)))
    return torch.cartesian_prod(torch.arange(conv.in_channels), *spans)
