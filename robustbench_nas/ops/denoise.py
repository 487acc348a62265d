"""Non-local means denoising, in its dot-product form."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_nas.ops.conv_bn import conv_bn
from robustbench_nas.ops.residual import ResidualOp
from robustbench_nas.runtime.recording import is_being_recorded


class Denoise(ResidualOp):
    """x + BN(non-local means of x)."""

    def branch(self, x: Tensor) -> Tensor:
        return self.bn(non_local_means(x))


class DenoiseWithConv(ResidualOp):
    """The paper's Fig. 2c: x + BN(1x1 conv(non-local means of x))."""

    def __init__(self, channels: int, stride: int) -> None:
        super().__init__(channels, stride)
        self.weight = nn.Conv2d(channels, channels, 1, bias=False).weight

    def branch(self, x: Tensor) -> Tensor:
        return conv_bn(non_local_means(x), self.weight, self.bn)


def non_local_means(x: Tensor) -> Tensor:
    """X XᵀX / (C·H·W), X being HW x C, multiplied in the cheaper order."""
    count, channels, height, width = x.shape
    # The product is cubic in x, which half precision cannot hold. Meta tensors have no autocast.
    with nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False):
        rows = x.to(torch.promote_types(x.dtype, torch.float32)).permute(0, 2, 3, 1).flatten(1, 2)
        size = channels * height * width
        if channels <= height * width:
            product = rows @ ((rows.mT @ rows if is_being_recorded() else Gram.apply(rows)) / size)
        else:
            product = (rows @ rows.mT / size) @ rows
    return product.view(count, height, width, channels).permute(0, 3, 1, 2)


class Gram(torch.autograd.Function):
    """XᵀX. Its gradient is one product in X's layout, where autograd takes two and a transposed sum."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return rows.mT @ rows

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (rows,) = ctx.saved_tensors
        return rows @ (gradient + gradient.mT)
