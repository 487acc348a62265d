"""What the adapters to other attack libraries share."""

from typing import Any

import torch
from torch import Tensor, nn

from robustbench_nas.attacks.losses import margin, targeted_margin

NORM_NAMES = {"linf": "Linf", "l2": "L2", "l1": "L1"}


@torch.no_grad()
def count_classes(model: nn.Module, x: Tensor) -> int:
    return model(x[:1]).shape[1]


def without_nan(x_adv: Tensor, x: Tensor) -> Tensor:
    """Pixels that a zero or NaN gradient turned into NaN go back to their clean value."""
    return torch.where(x_adv.isnan(), x, x_adv.detach())


def fall_back_to_margins(apgd: Any, classes: int) -> None:
    """Give an APGD of either library margins in place of DLR losses that need more classes."""
    if classes < 3:
        apgd.dlr_loss = margin
    if classes < 4:
        # The original keeps the targets on itself; torchattacks passes them.
        apgd.dlr_loss_targeted = lambda logits, y, target=None: targeted_margin(
            logits, y, apgd.y_target if target is None else target
        )
