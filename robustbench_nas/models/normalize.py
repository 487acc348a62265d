"""Normalisation inside the model, so that attacks work in pixels."""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from robustbench_nas.core.errors import InputError
from robustbench_nas.runtime.devices import device_of

PerChannel = float | Sequence[float] | Tensor


class Normalized(nn.Module):
    """`model` on (x - mean) / std. Each is one number, or one for each channel; None changes nothing."""

    mean: Tensor
    std: Tensor
    image_shape: tuple[int, ...] | None = None
    """That of the images which rbnas built it for."""
    classes: int | None = None
    """The number of classes that rbnas built it for."""
    frozen: tuple[str, ...] = ()
    """The parts of `model` that stay in eval mode, and so keep their statistics."""

    def __init__(self, model: nn.Module, mean: PerChannel | None, std: PerChannel | None) -> None:
        super().__init__()
        self.model = model
        self.training = getattr(model, "training", False)  # A frozen TorchScript module has no mode.
        self._register(mean, std)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for name, part in self.model.named_modules() if self.frozen else ():
            if name in self.frozen:
                part.eval()
        return self

    def normalise_by(self, mean: Sequence[float], std: Sequence[float]) -> None:
        """Its tensors keep their shape, so that its weights still fit a newly built model."""
        channels = len(self.mean)
        if channels > 1 and not {len(mean), len(std)} <= {1, channels}:
            raise InputError(f"Give mean and std as one number, or one for each of the {channels} channels.")
        self._register(*([*values] * (channels if len(values) == 1 else 1) for values in (mean, std)))

    def _register(self, mean: PerChannel | None, std: PerChannel | None) -> None:
        means = _checked("mean", 0.0 if mean is None else mean)
        stds = _checked("std", 1.0 if std is None else std)
        if min(stds) <= 0:
            raise InputError(f"std must be above 0, not {stds}.")
        if len(means) != len(stds) and 1 not in (len(means), len(stds)):
            raise InputError(
                f"mean has {len(means)} values but std has {len(stds)}. Give one for each channel."
            )
        device = device_of(self.model)
        self.register_buffer("mean", torch.tensor(means, device=device).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(stds, device=device).view(-1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        if (given := max(len(self.mean), len(self.std))) not in (1, x.shape[1]):
            raise InputError(f"mean and std are for {given} channels, but the images have {x.shape[1]}.")
        # Going through a flat view makes x's gradient contiguous, whatever layout the model works in.
        # Attack libraries call `view` on it.
        return self.model(((x - self.mean) / self.std).flatten().view(x.shape))


def _checked(name: str, given: PerChannel) -> list[float]:
    try:
        values = torch.as_tensor(given, dtype=torch.float32, device="cpu").flatten().tolist()
    except (TypeError, ValueError, RuntimeError):
        values = []
    if not values or not all(map(math.isfinite, values)):
        raise InputError(f"{name} must be a number, or one number for each channel, not {given!r}.")
    if max(map(abs, values)) > 1:
        raise InputError(
            f"{name} is for pixels in [0, 1], but is {given}. If it is for 0-255, divide it by 255."
        )
    return values
