"""Telling a plain call from one that TorchScript or `torch.export` records."""

import torch


def is_being_recorded() -> bool:
    """Whether a program is being made of the calls. It cannot hold a gradient written in Python."""
    return torch.jit.is_tracing() or torch.compiler.is_exporting()
