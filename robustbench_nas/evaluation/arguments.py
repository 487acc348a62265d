"""Checking the arguments that `rb.evaluate` and `rb.distances` share."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from robustbench_nas.core.errors import InputError
from robustbench_nas.data.checking import checked_images, images_from
from robustbench_nas.data.images import Images
from robustbench_nas.evaluation.batching import image_shape
from robustbench_nas.evaluation.session import Conditions
from robustbench_nas.models.normalize import Normalized
from robustbench_nas.models.probing import normalises
from robustbench_nas.runtime.devices import device_of, pick_device

_MOST_STREAMED_BYTES_IN_MEMORY = 2**24

UsersImages = Tensor | np.ndarray | Dataset | DataLoader
Statistic = float | Sequence[float] | None


def checked_arguments(
    model: nn.Module,
    images: UsersImages,
    labels: Tensor | np.ndarray | None,
    *,
    mean: Statistic,
    std: Statistic,
    seed: int,
    device: str | torch.device | None,
    see_through: bool,
    stand_in: nn.Module | None,
    batch_size: int | None,
    averaged_passes: int | None,
) -> tuple[nn.Module, Images, Conditions]:
    for role, module in (("model", model), ("stand-in", model if stand_in is None else stand_in)):
        if not isinstance(module, nn.Module):
            raise InputError(f"The {role} must be a torch.nn.Module, not a {type(module).__name__}.")
    if not isinstance(seed, Integral):
        raise InputError(f"The seed must be a whole number, not {seed!r}.")
    if not isinstance(see_through, bool):
        raise InputError("see_through is True or False. Give a module of your own as stand_in.")
    checked = _images(images, labels)
    if mean is not None or std is not None:
        if normalises(model, image_shape(checked)):
            raise InputError("This model already normalises its input. Leave mean and std out.")
        model = Normalized(model, mean, std)
        stand_in = None if stand_in is None else Normalized(stand_in, mean, std)
    conditions = Conditions(
        seed=int(seed),
        device=pick_device(device_of(model) if device is None else device),
        batch_size=batch_size,
        see_through=see_through,
        stand_in=stand_in,
        averaged_passes=averaged_passes,
    )
    return model, checked, conditions


def _images(images: Any, labels: Any) -> Images:
    if labels is None:
        if isinstance(images, Tensor | np.ndarray):
            raise InputError("Give the labels after the images, or give a Dataset or DataLoader of both.")
        return images_from(images, _MOST_STREAMED_BYTES_IN_MEMORY)
    if isinstance(images, Dataset | DataLoader):
        raise InputError(f"The {type(images).__name__} holds the labels itself. Leave `labels` out.")
    return checked_images(images, labels)
