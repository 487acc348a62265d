"""Watching the ways by which values can leave torch without a call that a record would show."""

import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Protocol
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robustbench_nas.bounds.rule import NoBoundsError
from robustbench_nas.runtime.torch_internals import Dispatching, uncompiled, watched_class

# Only these may give Python something other than a tensor. Properties, such as `shape`, are `__get__`.
READS_NO_VALUES = {
    *("__get__", "__hash__", "__len__", "_assert_tensor_metadata", "dim", "dim_order", "element_size"),
    *("get_device", "is_complex", "is_contiguous", "is_floating_point", "is_inference", "is_pinned"),
    *("is_same_size", "is_signed", "ndimension", "nelement", "numel", "record_stream", "register_hook"),
    *("result_type", "retain_grad", "size", "storage_offset", "stride", "sym_numel", "sym_size"),
    *("sym_storage_offset", "sym_stride", "type"),
}
_RUNS_PYTHON_ON_VALUES = {"apply_", "map_", "map2_"}
_NO_LISTS = (Tensor, np.ndarray, str, bytes, range, Mapping, torch.UntypedStorage, torch.TypedStorage)
# The calls that are left in an inlined graph lead to code that it does not show.
_UNSEEN_IN_A_SCRIPT = re.compile(r"= prim::(tolist|CallFunction|CallMethod)\b")
_ANOTHER_THREAD = "a part of it runs in another thread"


class Record(Protocol):
    used: list[int]
    """The ids of the tensors that the recorded calls took, in order."""
    source: str
    """The function of torch that Python is calling now."""

    def varies(self, tensor: Any) -> bool: ...
    def refuse(self, reason: str) -> None: ...


class PythonReads(TorchFunctionMode):
    """It refuses any read of a tensor on memory that depends on the image, however that tensor was made."""

    def __init__(self, record: Record) -> None:
        super().__init__()
        self._record = record

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        record, kwargs, name = self._record, kwargs or {}, getattr(func, "__name__", "").partition(".")[0]
        if name in READS_NO_VALUES:
            if isinstance(result := func(*args, **kwargs), dict) and record.varies(args[0]):
                record.refuse("values leave torch through a tensor's address, as for CuPy")
            return result
        given = [*args, *kwargs.values()]
        listed = [part for part in _in_sequences(given) if record.varies(part)]
        if name == "tensor_split":  # It reads the places of its cuts without a call.
            listed += filter(record.varies, given[1:])
        if not (listed or any(map(record.varies, given))):
            return func(*args, **kwargs)
        if name == "__deepcopy__":  # It would copy the memory as bytes, which no rule could follow.
            return args[0].detach().clone()
        start, record.source = len(record.used), name + "".join(f" ({x})" for x in given if type(x) is str)
        result = func(*args, **kwargs)
        record.source, outputs = "", tensors_in(result)
        # Inside the call this mode sees nothing, as when `torch.tensor` reads a list of tensors.
        is_read = not {*map(id, listed)} <= {*record.used[start:], *map(id, outputs)}
        if name == "__set__":
            if (attribute := func.__self__.__name__) != "requires_grad":
                record.refuse(f"it assigns to a tensor's .{attribute}, which no call shows")
        elif is_read or name in _RUNS_PYTHON_ON_VALUES or not (outputs or name == "__setitem__"):
            record.refuse(f"values leave torch through {name}, as for NumPy or a decision in Python")
        return result


@contextmanager
def within_python(record: Record) -> Iterator[None]:
    """`PythonReads` sees neither into TorchScript nor into other threads, so this watches their doors."""
    thread = threading.get_ident()

    def reads_of(script: Any) -> str:
        found = _UNSEEN_IN_A_SCRIPT.search(str(script.inlined_graph))
        return f"values may leave torch through {found[1]} in its TorchScript" if found else ""

    def guarded(method: Callable[..., Any], fault_of: Callable[[Any], str]) -> Callable[..., Any]:
        def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread and (fault := fault_of(self)):
                record.refuse(fault)
            return method(self, *args, **kwargs)

        return call

    with ExitStack() as stack:
        for owner, name, fault_of in (
            (torch.jit.ScriptFunction, "__call__", reads_of),
            (torch.ScriptMethod, "__call__", reads_of),
            # Starting a thread, and every queue, event and future, comes down to this.
            (threading.Condition, "__enter__", lambda _: _ANOTHER_THREAD),
        ):
            stack.enter_context(patch.object(owner, name, guarded(getattr(owner, name), fault_of)))
        yield


def refuse_other_threads(model: Callable[[Tensor], Tensor], x: Tensor) -> None:
    """A thread can also be reached without `threading`. Only the class of a tensor sees such a use of it.

    A model may look at that class and fail, so this run is no part of the record.
    """
    thread, threads, marked = threading.get_ident(), set(), []

    def on_use(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        threads.add(threading.get_ident())
        return function(*args, **kwargs)

    def on_call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        for tensor in tensors_in(result := function(*args, **kwargs)):
            if type(tensor) is Tensor:
                marked.append(tensor)
                tensor.__class__ = watched
        return result

    watched = watched_class(on_use)
    try:
        with suppress(Exception), uncompiled(), Dispatching(on_call):
            model(x.clone())
    finally:
        for tensor in marked:
            tensor.__class__ = Tensor
    if threads - {thread}:
        raise NoBoundsError(_ANOTHER_THREAD)


def tensors_in(nested: Any) -> list[Tensor]:
    """It runs for every call of every step of a training, where `leaves_of` would be too slow."""
    if isinstance(nested, dict | list | tuple):
        parts = nested.values() if isinstance(nested, dict) else nested
        return [tensor for part in parts for tensor in tensors_in(part)]
    return [nested] if isinstance(nested, Tensor) else []


def _in_sequences(parts: Sequence[Any]) -> Iterator[Any]:
    """What the lists and their like among `parts` hold, at any depth."""
    for part in parts:
        if hasattr(part, "__getitem__") and hasattr(part, "__len__") and not isinstance(part, _NO_LISTS):
            yield from (items := [part[place] for place in range(len(part))])
            yield from _in_sequences(items)
