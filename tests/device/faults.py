"""Faults to plant in a simulated device.

A fault is called after each kernel as `fault(name, args, result)`. It returns another result, or None to
leave it alone, or it raises.
"""

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from tests.device.state import tensors_in


def is_channels_last(tensor):
    return tensor.dim() == 4 and suggest_memory_format(tensor) == torch.channels_last


def padded_pooling(name, args, result):
    """CUDA in torch 2.11 (pytorch/pytorch#188344): a padded average pool's gradient is shifted."""
    if name != "avg_pool2d_backward" or not is_channels_last(args[1]) or not any(args[4]):
        return None
    down, right = args[4][0], args[4][-1]
    height, width = result.shape[2:]
    return result.copy_(F.pad(result, [right, 0, down, 0])[:, :, :height, :width])


def mps_failures(name, args, result):
    """What MPS cannot do in torch 2.11 (pytorch/pytorch#175189, #175190 and #141948)."""
    if name in ("native_batch_norm_backward", "avg_pool2d_backward") and is_channels_last(args[1]):
        raise RuntimeError(f"{name} fails on MPS for channels-last input")
    if name.startswith("scatter_reduce") and args[0].dtype == torch.int64:
        raise RuntimeError("scatter_reduce on MPS is not supported for torch.int64")


def wrong_kernel(kernel, change=lambda tensor: 1.5 * tensor, *, only_channels_last=False):
    """The kernel of this name, such as "convolution_backward", gives `change` of each float result."""

    def fault(name, args, result):
        if name != kernel or (only_channels_last and not any(map(is_channels_last, tensors_in(args)))):
            return None
        return _changed(result, change)

    return fault


def rounding(size=1e-6):
    """No fault, but what any GPU does: sums are taken in another order, so their last digits differ."""
    generator = torch.Generator().manual_seed(0)

    def blurred(tensor):
        return tensor + size * tensor.abs().mean() * torch.randn(tensor.shape, generator=generator)

    def fault(name, args, result):
        return _changed(result, blurred) if name.startswith(("convolution", "mm", "addmm", "bmm")) else None

    return fault


def tf32():
    """No fault either: convolutions keep three digits unless TF32 is switched off."""
    coarse = rounding(1e-3)

    def fault(name, args, result):
        allowed = name.startswith("convolution") and torch.backends.cudnn.conv.fp32_precision == "tf32"
        return coarse(name, args, result) if allowed else None

    return fault


def _changed(result, change):
    return tree_map_only(Tensor, lambda t: t.copy_(change(t)) if t.is_floating_point() else t, result)
