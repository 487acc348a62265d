"""What a library's network does to images first, moved inside the model so that attacks work in pixels.

These steps are hooks. Unlike wrappers, hooks leave the weights' names as the library has them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.warning_codes import Code
from robustbench_nas.models.normalize import Normalized


@dataclass(frozen=True)
class Resizing:
    """How a library prepares a photograph: it resizes it, then keeps the centre."""

    resized: int | tuple[int, int]
    """The shorter side, or the height and the width."""
    kept: tuple[int, int]
    interpolation: str = "bilinear"

    def __call__(self, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        x = inputs[0]
        if x.shape[2:] == self.kept:  # The images have been prepared already.
            return x
        size: Sequence[int] = (
            [self.resized * side // min(x.shape[2:]) for side in x.shape[2:]]
            if isinstance(self.resized, int)
            else self.resized
        )
        # Without antialiasing, a shrunken image would ignore some pixels altogether.
        x = F.interpolate(x, size, mode=self.interpolation, antialias=True)
        top, left = (round((side - kept) / 2) for side, kept in zip(size, self.kept, strict=True))
        return F.pad(x, [-left, left + self.kept[1] - size[1], -top, top + self.kept[0] - size[0]])


def preprocessed(
    network: nn.Module, mean: Sequence[float], std: Sequence[float], resizing: Resizing | None
) -> Normalized:
    """`network` on pixels in [0, 1], giving plain logits. A colour network takes grey images too."""
    network.register_forward_hook(_logits)
    if resizing:
        network.register_forward_pre_hook(resizing)
    model = Normalized(network, mean, std)
    if len(mean) == 3:
        # The network needs its own hook for when the user's mean and std replace the library's.
        for module in (model, network):
            module.register_forward_pre_hook(_in_colour)
    return model


def warn_of_another_size(network: nn.Module, info: DataInfo, published: tuple[int, int]) -> None:
    """For pretrained weights, whose published figures hold for one size of image."""
    if (info.height, info.width) != published:
        message = (
            f"The pretrained weights are for images of {published[0]}x{published[1]}, but these are "
            f"{info.height}x{info.width}, and ε is measured on these. To compare with published figures, "
            f"give images of that size. A folder of photographs gets it with :size={published[0]}."
        )
        vars(network)["rbnas_warnings"] = [Code.OTHER_IMAGE_SIZE(message)]


def _in_colour(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].expand(-1, 3, -1, -1)


def _logits(_module: nn.Module, _inputs: Any, output: Any) -> Tensor:
    return getattr(output, "logits", output)
