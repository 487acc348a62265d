"""Seeding code that draws from global generators: initialisers, dropout, plugins and other libraries."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_CPU = torch.device("cpu")


@contextmanager
def restored_globals(device: torch.device) -> Iterator[None]:
    """The global generators of torch, NumPy and Python get their states back when the block ends."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    kind = "mps" if device.type == "mps" else "cuda"
    # A library may seed every GPU at once, so the state of each is kept.
    devices = range(torch.get_device_module(kind).device_count() if device.type == kind else 0)
    try:
        with torch.random.fork_rng(devices, device_type=kind):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def seeded_globals(seed: int, device: torch.device = _CPU) -> Iterator[None]:
    """Seed the global generators, and restore them afterwards."""
    with restored_globals(device):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        is_gpu = device.type in ("cuda", "mps")
        (torch.manual_seed if is_gpu else torch.default_generator.manual_seed)(seed)
        yield
