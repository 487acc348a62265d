"""Finding what a model changes when it is called again."""

import io
import pickle
import random
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robustbench_nas.models.borrowing import all_modules
from robustbench_nas.models.state import mark_of, own_values

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)

_Named = dict[tuple[int, str], Any]
"""Values by the id of what holds them, and by a name that can be shown."""


@torch.no_grad()
def changed_by_a_call(model: nn.Module, x: Tensor) -> str | None:
    """The name of a generator, counter or other state that moves on, as a filled cache does not."""
    model(x)
    generators = _generators_near(all_modules(model))
    return _changed(lambda: _values_of(model) | generators, lambda: model(x))


def changed_in(model: nn.Module, step: Callable[[], object]) -> str | None:
    """The name of a weight, buffer or attribute that has another value after `step`."""
    return _changed(lambda: _values_of(model), step)


def _changed(values: Callable[[], _Named], step: Callable[[], object]) -> str | None:
    first = values()  # They stay alive, so that no new value gets the id of an old one.
    before = {key: _fingerprint(value) for key, value in first.items()}
    step()
    after = {key: _fingerprint(value) for key, value in values().items()}
    return next((key[1] for key in before | after if before.get(key) != after.get(key)), None)


def _values_of(model: nn.Module) -> _Named:
    return {
        (id(module), f"{type(module).__name__}.{name}"): value
        for module in all_modules(model)
        for name, value in (own_values(module) | dict(module.named_parameters(recurse=False))).items()
    }


def _generators_near(modules: list[nn.Module]) -> _Named:
    """The global ones, and those in the model's functions, in their files, and in what those import."""
    # A method is pickled with its object.
    found: _Named = {
        (0, "the state of Python's `random`"): random.getstate,
        (0, "the state of `numpy.random`"): np.random.get_state,
    }
    for module in modules:
        for name, value in vars(module).items():
            if callable(value):
                found[id(module), f"{type(module).__name__}.{name}"] = value
    classes = {kind for module in modules for kind in type(module).__mro__}
    spaces = [vars(owner) for owner in (*classes, *modules)]
    for _ in range(2):
        spaces += _namespaces_of(value for space in spaces for value in list(space.values()))
    return found | {
        (id(value), f"the state of the generator `{name}`"): value
        for space in spaces
        for name, value in list(space.items())
        if issubclass(type(value), _GENERATORS)
    }


def _namespaces_of(values: Iterable[Any]) -> list[Any]:
    found: dict[int, dict[str, Any]] = {}
    for value in values:
        if type(value) is ModuleType:
            found[id(vars(value))] = vars(value)
        elif type(value) is FunctionType:
            found[id(value.__globals__)] = value.__globals__
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                with suppress(ValueError):  # The cell is empty.
                    found[id(cell)] = {name: cell.cell_contents}
    return list(found.values())


def _fingerprint(value: Any) -> object:
    """Pickling reaches into any object. What it writes is never read back."""
    with suppress(Exception):
        pickler = _ByValue(buffer := io.BytesIO())
        pickler.fast = True  # Otherwise equal values differ by which of their parts are one object.
        pickler.dump(value)
        return hash(buffer.getvalue())
    return id(value), mark_of(value)


class _ByValue(pickle.Pickler):
    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, Tensor):  # Its own pickle holds its address.
            # NumPy gets a copy, since memory that it has seen can never be resized.
            copy = value.detach().to_dense().to("cpu", copy=True, memory_format=torch.contiguous_format)
            return hash(copy.flatten().view(torch.uint8).numpy().tobytes())
        return id(value) if isinstance(value, nn.Module | FunctionType) else None
