"""Strided 1x1 convolutions, as a subsampling and a plain one.

In channels-last layout, the CPU's gradient of such a kernel overruns a buffer when there are few input
channels (oneDNN's issue 6035). The process crashes, or learns from wrong gradients.
"""

from torch import Tensor, nn
from torch.nn import functional as F


def subsampled(x: Tensor, stride: int) -> Tensor:
    """Every `stride`th row and column. Slicing in this order of axes keeps the gradient channels-last."""
    return x.permute(0, 2, 3, 1)[:, ::stride, ::stride].permute(0, 3, 1, 2)


def make_safe_for_channels_last(network: nn.Module) -> bool:
    """Rewrite the convolutions at risk, and say whether all of them could be rewritten."""
    at_risk = [module for module in network.modules() if isinstance(module, nn.Conv2d) and _at_risk(module)]
    for conv in at_risk:
        if type(conv) is nn.Conv2d and conv.padding == (0, 0) and conv.stride[0] == conv.stride[1]:
            conv.__class__ = _SubsamplingConv
    return all(isinstance(conv, _SubsamplingConv) for conv in at_risk)


def _at_risk(conv: nn.Conv2d) -> bool:
    widest_block = 16
    return conv.kernel_size == (1, 1) and conv.stride != (1, 1) and conv.weight.shape[1] % widest_block != 0


class _SubsamplingConv(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return F.conv2d(subsampled(input, self.stride[0]), self.weight, self.bias, groups=self.groups)
