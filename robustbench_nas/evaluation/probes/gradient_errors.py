"""Telling a model that autograd cannot differentiate from a device that failed for a moment."""

import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_nas.models.classifier import is_models_own
from robustbench_nas.runtime.torch_internals import all_saved

_TRIES = 3


@torch.enable_grad()
def gradient_error(model: nn.Module, x: Tensor) -> str:
    """Returns why autograd fails on `model`, as it does on floor division or `x.numpy()`; else nothing.

    An error is the model's only if it comes every time and, in the backward pass, the model's own graph
    explains it. Any other is raised: taken for a missing gradient, it would make the model look robust.
    """
    errors = []
    for _ in range(_TRIES):
        point, logits = x.clone().requires_grad_(), None
        try:
            logits = model(point)
            if logits.requires_grad:
                torch.autograd.grad(logits.sum(), point, allow_unused=True, retain_graph=True)
        except Exception as error:
            if not is_models_own(error) or not (logits is None or _graph_explains(error, logits)):
                raise
            errors.append(str(error).partition("\n")[0] or type(error).__name__)
        else:
            return ""
    return errors[0]


def graph_nodes(output: Tensor) -> Iterator[Any]:
    """Returns the operations that autograd has recorded on the way to `output`."""
    waiting, seen = [output.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield node


def has_no_derivative(node: Any) -> bool:
    return node.name().endswith(("::NotImplemented", "::Error"))


def _graph_explains(error: Exception, logits: Tensor) -> bool:
    """Says whether the graph explains `error`. No kernel runs, so the device's state cannot matter."""
    if any(has_no_derivative(node) or _lost_its_tensors(node) for node in graph_nodes(logits)):
        return True
    # The model's own backward function may refuse. On a GPU it may also just have met the device's error.
    frames = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    in_own_backward = any(isinstance(owner, torch.autograd.function.BackwardCFunction) for owner in frames)
    return in_own_backward and (logits.is_cpu or isinstance(error, NotImplementedError))


def _lost_its_tensors(node: Any) -> bool:
    """Says whether the model has overwritten or freed what `node` saved for the backward pass."""
    try:
        all_saved(node)
    except RuntimeError:
        return True
    return False
