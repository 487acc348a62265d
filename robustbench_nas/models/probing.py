"""Trying a model on blank images, to see whether it fits the data."""

import torch
from torch import nn

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError, PluginError

_IMAGES = 2


def misfit(model: nn.Module, info: DataInfo) -> str | None:
    """Why `model`, on the CPU, cannot classify such images; None if it can. Its modes are kept."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            logits = model.eval()(torch.full((_IMAGES, info.channels, info.height, info.width), 0.5))
    except (InputError, PluginError):
        raise
    except Exception as error:
        shape = f"{info.channels}x{info.height}x{info.width}"
        return f"it fails on images of {shape} ({type(error).__name__}: {error})"
    finally:
        for module, training in modes:
            module.training = training
    if not isinstance(logits, torch.Tensor):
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
