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
    if logits.shape != (_IMAGES, info.classes):
        return (
            f"for {_IMAGES} images of {info.classes} classes it gives logits of shape {tuple(logits.shape)}"
        )
    return None
