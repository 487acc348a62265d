"""Finding what a model changes when it is called again with the same images."""

import io
import pickle
import random
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robustbench_nas.models.borrowing import all_modules
from robustbench_nas.models.state import own_values


@torch.no_grad()
def changed_by_a_call(model: nn.Module, x: Tensor) -> str | None:
    """The name of a generator, counter or other state that moves on, as a filled cache does not."""
    model(x)
    before = _snapshot(model)
    model(x)
    after = _snapshot(model)
    return next((name for (place, name), value in after.items() if before.get((place, name)) != value), None)


def _snapshot(model: nn.Module) -> dict[tuple[int, str], int | None]:
    values: dict[tuple[int, str], Any] = {
        (0, "the state of Python's `random`"): random.getstate(),
        (0, "the state of `numpy.random`"): np.random.get_state(),
    }
    for module in all_modules(model):
        for name, value in (own_values(module) | dict(module.named_parameters(recurse=False))).items():
            values[id(module), f"{type(module).__name__}.{name}"] = value
    return {key: _fingerprint(value) for key, value in values.items()}


def _fingerprint(value: Any) -> int | None:
    """Pickling reaches into any object. What it writes is never read back."""
    with suppress(Exception):
        pickler = _ByValue(buffer := io.BytesIO())
        pickler.fast = True  # Otherwise equal values differ by which of their parts are one object.
        pickler.dump(value)
        return hash(buffer.getvalue())
    return None


class _ByValue(pickle.Pickler):
    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, Tensor):  # Its own pickle holds its address.
            return hash(value.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes())
        return id(value) if isinstance(value, nn.Module) else None
