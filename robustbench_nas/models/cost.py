"""What a network costs, and finding the widest one within a cap."""

from collections.abc import Callable

import torch
from torch import nn

from robustbench_nas.core.data_info import DataInfo


def count_parameters(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())


def count_multiply_adds(model: nn.Module, shape: tuple[int, ...]) -> int:
    """Those of convolutions and matrix products, for one image. It leaves `model` in eval mode."""
    from torch.utils.flop_counter import FlopCounterMode

    # Meta tensors have shapes and no values, so a network of any size takes no time.
    tensors = {name: value.to("meta") for name, value in (*model.named_parameters(), *model.named_buffers())}
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        torch.func.functional_call(model.eval(), tensors, torch.zeros(2, *shape, device="meta"))
    return counter.get_total_flops() // 4


def image_shape(info: DataInfo) -> tuple[int, int, int]:
    return info.channels, info.height, info.width


def widest(load: Callable[[int], float], most: int) -> int:
    """The largest width up to `most` whose `load`, its cost over the cap, is at most 1; or else 0."""
    fits, too_wide, width = 0, most + 1, min(16, most)
    while too_wide - fits > 1:
        fraction = load(width)
        fits, too_wide = (width, too_wide) if fraction <= 1 else (fits, width)
        # Costs grow about with the square of the width, so this guess soon lands beside the answer.
        width = min(max(round(width / fraction**0.5), fits + 1), too_wide - 1)
    return fits
