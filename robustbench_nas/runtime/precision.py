"""Choosing a precision, and computing in plain float32 whatever the caller has switched on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import backends

# A switch that is set to "none" follows a more general one, which comes earlier here.
_SWITCHES: tuple[Any, ...] = (
    backends,
    *attrgetter("cudnn", "cudnn.conv", "cudnn.rnn", "cuda.matmul")(backends),
    *attrgetter("matmul", "conv", "rnn")(backends.mkldnn),
)


def uses_bf16(precision: str, device: torch.device) -> bool:
    """The precision "auto" takes bf16 where the hardware computes in it, since emulating it is slow."""
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@contextmanager
def with_gradients() -> Iterator[None]:
    """Turns autograd on. Tensors from inference mode must be copied before a graph can keep them."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Plain float32 with autograd on, whatever the caller has set: no autocast, no TF32."""
    with ExitStack() as stack:
        stack.enter_context(with_gradients())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(_without_tf32())
        yield


@contextmanager
def _without_tf32() -> Iterator[None]:
    """torch has old switches and new ones, and refuses to read an old one that the new ones contradict.

    A model may read either kind, as `torch.backends.cudnn.flags` does, so both are set.
    """
    precisions = [switch.fp32_precision for switch in _SWITCHES]
    for switch in _SWITCHES:
        switch.fp32_precision = "ieee"
    matmul_precision = torch.get_float32_matmul_precision()
    try:
        cudnn_allowed = backends.cudnn.allow_tf32
    except RuntimeError:  # It contradicts the new switches, which are now off, so it is on.
        cudnn_allowed = True
    torch.set_float32_matmul_precision("highest")
    backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul_precision)
        backends.cudnn.allow_tf32 = cudnn_allowed
        for switch, precision in zip(_SWITCHES, precisions, strict=True):
            switch.fp32_precision = "none"
            if switch.fp32_precision != precision:
                switch.fp32_precision = precision
