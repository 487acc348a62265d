"""Trying a model on blank images, to see whether it fits the data and what it does with it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError, PluginError
from robustbench_nas.runtime.devices import device_of
from robustbench_nas.runtime.seeding import seeded_globals

_IMAGES = 2


def misfit(model: nn.Module, info: DataInfo) -> str | None:
    """Why `model` cannot classify such images; None if it can."""
    try:
        logits = _answer(model, (info.channels, info.height, info.width))
    except (InputError, PluginError):
        raise
    except Exception as error:
        shape = f"{info.channels}x{info.height}x{info.width}"
        return f"it fails on images of {shape} ({type(error).__name__}: {error})"
    if not isinstance(logits, Tensor):
        return f"it returns a {type(logits).__name__}, not a tensor of logits"
    if logits.ndim != 2 or len(logits) != _IMAGES:
        return f"for {_IMAGES} images it gives logits of shape {tuple(logits.shape)}, not one row for each"
    if logits.shape[1] != info.classes:
        return (
            f"it has {logits.shape[1]} classes, not {info.classes}{class_count_cure(logits.shape[1], info)}"
        )
    return None


def class_count_cure(model_classes: int, info: DataInfo) -> str:
    if model_classes <= info.classes:
        return ""
    return f" (if your folder or .npz only lacks the last classes, add :classes={model_classes} to its path)"


def normalises(model: nn.Module, shape: Sequence[int]) -> bool:
    """Whether some layer holds a mean and a std of such images, under their usual names, and uses them."""
    for module in model.modules():
        mean, std = (_per_channel(module, names, shape[0]) for names in (("mean", "mu"), ("std", "sigma")))
        if mean and std and _is_used(module, mean, model, shape):
            return True
    return False


def _per_channel(module: nn.Module, names: tuple[str, ...], channels: int) -> str | None:
    for name in names:
        with suppress(TypeError, ValueError, RuntimeError):
            if torch.as_tensor(getattr(module, name, None)).numel() in (1, channels):
                return name
    return None


def _is_used(module: nn.Module, name: str, model: nn.Module, shape: Sequence[int]) -> bool:
    """Whether a NaN in its place reaches the logits, or breaks the model on the way."""
    value = getattr(module, name)
    nans = torch.as_tensor(value) * torch.nan
    # An entry here hides a buffer or a parameter of the same name.
    with patch.dict(vars(module), {name: nans if isinstance(value, Tensor) else nans.tolist()}):
        try:
            return bool(_answer(model, shape).isnan().any())
        except Exception:
            return True


def _answer(model: nn.Module, shape: Sequence[int]) -> Any:
    """The model's output in eval mode. Its modes and the global random state are kept."""
    modes, device = [(module, module.training) for module in model.modules()], device_of(model)
    try:
        with torch.no_grad(), seeded_globals(0, device):
            return model.eval()(torch.full((_IMAGES, *shape), 0.5, device=device))
    finally:
        for module, training in modes:
            module.training = training
