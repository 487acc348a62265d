"""Seeding code that can only draw from torch's global generator, such as dropout and initialisers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def seeded_globally(seed: int, device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        yield
