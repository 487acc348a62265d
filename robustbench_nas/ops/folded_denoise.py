"""Denoising for a copy that is only attacked. It rounds differently, so training does not use it."""

import torch
from torch import Tensor, nn

from robustbench_nas.ops.denoise import Denoise, Gram


def can_fold(module: nn.Module) -> bool:
    return type(module) is Denoise and module.stride == 1 and not module.bn.training


class FoldedDenoise(Denoise):
    """The batch norm and the sum with x go into the matrix product, which saves passes over the features."""

    def forward(self, x: Tensor) -> Tensor:
        count, channels, height, width = x.shape
        bn = self.bn
        assert bn.running_mean is not None and bn.running_var is not None
        scale = bn.weight * (bn.running_var + bn.eps).rsqrt()
        shift, scale = bn.bias - bn.running_mean * scale, scale / (channels * height * width)
        rows = x.permute(0, 2, 3, 1).flatten(1, 2)
        if channels <= height * width:
            mixing = torch.addcmul(torch.eye(channels, device=x.device), Gram.apply(rows), scale)
            rows = torch.baddbmm(shift, rows, mixing)
        else:
            rows = torch.baddbmm(rows + shift, Gram.apply(rows.mT), rows * scale)
        return rows.view(count, height, width, channels).permute(0, 3, 1, 2)
