"""Checking the tensors and arrays that users give as images and labels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from robustbench_nas.core.errors import InputError
from robustbench_nas.data.images import TensorImages

_ROUNDING = 1e-5


def checked_images(images: Any, labels: Any) -> TensorImages:
    """A user's tensors or arrays as `Images`. The originals are never written to."""
    pixels = _as_tensor(images, "images")
    _check_shape(tuple(pixels.shape))
    classes = _checked_labels(_as_tensor(labels, "labels"), len(pixels))
    return TensorImages(_checked_range(pixels), classes)


def _as_tensor(values: Any, what: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    try:
        # torch takes neither read-only arrays nor negative strides.
        return torch.from_numpy(np.require(values, requirements=["C", "W"]))
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"The {what} must be one tensor or array of numbers; this {type(values).__name__} is not."
        ) from None


def _check_shape(shape: tuple[int, ...]) -> None:
    if 0 in shape:
        raise InputError(f"There are no images: their shape is {shape}.")
    wanted = f"Images must have the shape (count, channels, height, width), not {shape}."
    if len(shape) == 3:
        raise InputError(f"{wanted} Use images[:, None] for greyscale images, or image[None] for one image.")
    if len(shape) != 4:
        raise InputError(wanted)
    if has_channels_last(shape):
        raise InputError(
            f"{wanted} Move the channels: permute(0, 3, 1, 2), or NumPy's transpose(0, 3, 1, 2)."
        )


def has_channels_last(shape: tuple[int, ...]) -> bool:
    return shape[3] in (1, 3) and shape[1] > 4


def _checked_range(pixels: Tensor) -> Tensor:
    if pixels.dtype == torch.uint8:
        if pixels.max() == 1:
            raise InputError(
                "These uint8 images hold only 0 and 1, but uint8 pixels run from 0 to 255. "
                "If 1 means white, pass them as floats."
            )
        return pixels
    if not pixels.is_floating_point():
        raise InputError(f"Images must be uint8, or floats in [0, 1], not {pixels.dtype}. Convert them.")
    low, high = (float(bound) for bound in torch.aminmax(pixels))
    if not np.isfinite([low, high]).all():
        raise InputError("The images hold NaN or infinite values. Pixels must be in [0, 1].")
    if low < -_ROUNDING or high > 1 + _ROUNDING:
        raise InputError(
            f"Pixels must be in [0, 1], but these run from {low:.6g} to {high:.6g}. "
            "If they are in 0-255, divide by 255. If they are normalised, pass the plain images and give "
            "the normalisation as mean= and std= (--mean and --std), so that ε is measured in pixels."
        )
    return pixels.float() if low >= 0 and high <= 1 else pixels.float().clamp(0, 1)


def _checked_labels(labels: Tensor, count: int) -> Tensor:
    if labels.shape not in ((count,), (count, 1)):
        cure = " For one-hot labels use labels.argmax(1)." if labels.ndim == 2 else ""
        raise InputError(
            f"{count} images need {count} labels, one class index each; "
            f"the labels have the shape {tuple(labels.shape)}.{cure}"
        )
    labels = labels.cpu().flatten()
    indices = labels.long()
    if (labels.is_floating_point() and (indices != labels).any()) or indices.min() < 0:
        raise InputError("Labels must be class indices: whole numbers from 0 up.")
    return indices
