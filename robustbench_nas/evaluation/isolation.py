"""Borrowing a user's model, and giving it back as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


@contextmanager
def borrowed(model: nn.Module, device: torch.device) -> Iterator[None]:
    """`model` in eval mode and float32 on `device`, with frozen weights."""
    modes = [(module, module.training) for module in model.modules()]
    weights = [(weight, weight.data, weight.requires_grad) for weight in model.parameters()]
    buffers = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
    ]
    try:
        for weight, data, _ in weights:
            weight.requires_grad_(False).data = _placed(data, device)
        for module, name, buffer in buffers:
            # A copy, since some layers update their buffers even in eval mode.
            setattr(module, name, _placed(buffer, device).clone())
        model.eval()
        yield
    finally:
        for module, training in modes:  # parents come first, so each layer ends in its own mode
            module.train(training)
        for weight, data, requires_grad in weights:
            weight.data = data
            weight.requires_grad_(requires_grad)
        for module, name, buffer in buffers:
            setattr(module, name, buffer)


def _placed(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, torch.float32 if tensor.is_floating_point() else tensor.dtype)
