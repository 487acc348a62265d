"""What a model remembers of its queries, and making it forget."""

import copy
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from robustbench_nas.models.borrowing import BOOKKEEPING
from robustbench_nas.runtime.torch_internals import write_count

_CONTAINERS = (list, dict, set, deque, np.ndarray)


class FirstState:
    """The buffers and plain attributes that `modules` have now."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._kept = {
            module: {name: _Kept(value) for name, value in own_values(module).items()} for module in modules
        }

    def restore(self) -> bool:
        """Whether anything had changed. Tensors come back as copies, since a graph may still need the old."""
        has_changed = False
        for module, kept in self._kept.items():
            now = own_values(module)
            for name in now.keys() - kept.keys():
                delattr(module, name)
                has_changed = True
            for name, first in kept.items():
                if not first.is_still(now.get(name)):
                    setattr(module, name, first.renewed())
                    has_changed = True
        return has_changed


def own_values(module: nn.Module) -> dict[str, Any]:
    """Its mode and its parameters are not among them."""
    plain = {
        name: value for name, value in vars(module).items() if name not in BOOKKEEPING and not callable(value)
    }
    return plain | dict(module.named_buffers(recurse=False, remove_duplicate=False))


class _Kept:
    def __init__(self, value: Any) -> None:
        self._value, self._copy, self._mark = value, _copied(value), mark_of(value)

    def is_still(self, value: Any) -> bool:
        return value is self._value and mark_of(value) == self._mark

    def renewed(self) -> Any:
        # A container is refilled, since a hook may hold it too.
        if mark_of(self._value) == self._mark:
            return self._value
        if isinstance(self._value, np.ndarray):
            self._value[...] = self._copy
        elif isinstance(self._value, list | deque):
            self._value.clear()
            self._value.extend(self._copy)
        elif isinstance(self._value, dict | set):
            self._value.clear()
            self._value.update(self._copy)
        else:
            self._value = _copied(self._copy)
        self._mark = mark_of(self._value)
        return self._value


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    return copy.copy(value) if isinstance(value, _CONTAINERS) else value


def mark_of(value: Any) -> object:
    """It changes when `value` is changed in place."""
    if isinstance(value, Tensor):
        return write_count(value)
    if isinstance(value, np.ndarray):
        return hash(value.tobytes())
    if isinstance(value, _CONTAINERS):
        return tuple(map(id, value.values() if isinstance(value, dict) else value))
    return None
