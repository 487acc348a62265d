"""Keeping torch functions away from the channels-last layout, in which some GPU kernels are wrong."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from robustbench_nas.runtime.torch_internals import (
    function_mode_count,
    innermost_function_mode,
    leave_function_mode,
    map_tensors,
)

KNOWN_FAULTS: dict[str, tuple[Callable[..., Any], ...]] = {
    # With padding, the gradient is wrong in torch 2.11 (pytorch/pytorch#188344).
    "cuda": (F.avg_pool2d,),
    # These gradients are wrong, or abort the process (pytorch/pytorch#175189 and #175190). The convolution
    # is sound, but it would hand the layout on to the rest.
    "mps": (F.avg_pool2d, F.adaptive_avg_pool2d, F.batch_norm, F.conv2d),
}


def in_default_layout(tensor: Tensor) -> Tensor:
    """Images or kernels on a GPU, no longer channels-last. Any other tensor is returned as it is."""
    if tensor.dim() != 4 or tensor.is_cpu:
        return tensor
    # `contiguous` would leave the strides of a single channel, by which torch also chooses a kernel.
    return tensor.to(memory_format=torch.contiguous_format)


class ContiguousInputs(TorchFunctionMode):
    """While this is entered, the given functions get their inputs in the default layout."""

    def __init__(self, functions: Collection[Callable[..., Any]], owner: nn.Module | None = None) -> None:
        super().__init__()
        self.functions, self.owner = functions, owner

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self.functions:
            args, kwargs = map_tensors(in_default_layout, (args, kwargs))
        return func(*args, **(kwargs or {}))


def avoid_known_faults(module: nn.Module, kinds: Collection[str] = tuple(KNOWN_FAULTS)) -> None:
    """From now on, `module` avoids the known faults whenever its input is on a device of these kinds.

    That slows each torch call in it a little there, so name only the kinds on which it can meet a fault.
    """
    module.register_forward_pre_hook(partial(_enter, kinds), prepend=True)
    module.register_forward_hook(partial(_leave, kinds), prepend=True, always_call=True)


@contextmanager
def no_guard_left_on() -> Iterator[None]:
    """torch skips the hook that leaves a guard when Ctrl-C, or any such `BaseException`, ends the call."""
    depth = function_mode_count()
    try:
        yield
    finally:
        while function_mode_count() > depth:
            leave_function_mode()


def _enter(kinds: Collection[str], module: nn.Module, args: tuple[Any, ...]) -> None:
    if kind := _guarded_kind(kinds, args):
        ContiguousInputs(KNOWN_FAULTS[kind], module).__enter__()


def _leave(kinds: Collection[str], module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    # This also runs when an earlier hook has failed, so that the guard was never entered.
    if _guarded_kind(kinds, args) and getattr(innermost_function_mode(), "owner", None) is module:
        leave_function_mode()


def _guarded_kind(kinds: Collection[str], args: tuple[Any, ...]) -> str | None:
    if args and isinstance(args[0], Tensor) and (kind := args[0].device.type) in kinds:
        return kind
    return None
