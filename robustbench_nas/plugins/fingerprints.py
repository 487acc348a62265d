"""Hashing a Python object by all that decides what it does: its code, its values, and what they refer to."""

import copyreg
import dis
import hashlib
import os
import sys
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from robustbench_nas.core.digests import file_digest
from robustbench_nas.plugins.imports import is_users, ordinary_module
from robustbench_nas.plugins.user_files import is_library

_MOST_PARTS = 5_000_000
_CLASS_BOOKKEEPING = {"__dict__", "__weakref__", "__module__", "__doc__", "__firstlineno__", "__slotnames__"}
_CLASS_BOOKKEEPING |= {"_abc_impl", "__annotations__", "__dataclass_fields__", "__orig_bases__"}


def fingerprint(value: Any) -> str | None:
    """Equal for objects that do the same in any process. None if some part of `value` cannot be read."""
    hasher = _Hasher()
    try:
        hasher.add(value)
    except Exception:  # Objects refuse to be taken apart with errors of every kind.
        return None
    return hasher.hash.hexdigest()[:16]


class _Hasher:
    def __init__(self) -> None:
        self.hash, self._parts = hashlib.sha256(), 0
        # The objects are kept, so that no later one can have the same id.
        self._seen: dict[int, tuple[int, Any]] = {}

    def add(self, value: Any) -> None:
        self._parts += 1
        if self._parts > _MOST_PARTS:
            raise OverflowError
        if isinstance(value, str | PurePath):
            # A text that names a file stands for the file's content too.
            content = file_digest(Path(value)) if os.path.isfile(value) else ""  # noqa: PTH113 - It never raises.
            self._write(f"{value!r}{content}")
        elif value is None or value is Ellipsis or type(value) in (bool, int, float, complex):
            self._write(repr(value))
        elif isinstance(value, bytes | memoryview):
            self._write(f"{len(value)} bytes")
            self.hash.update(value)
        elif type(value) is tuple:
            self._write(f"{len(value)} items")
            for item in value:
                self.add(item)
        elif id(value) in self._seen:
            self._write(f"again {self._seen[id(value)][0]}")
        else:
            self._seen[id(value)] = len(self._seen), value
            self.add(_taken_apart(value))

    def _write(self, text: str) -> None:
        self.hash.update(text.encode(errors="backslashreplace") + b"\0")


def _taken_apart(value: Any) -> tuple[Any, ...]:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        content = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
        return "tensor", str(value.dtype), tuple(value.shape), value.requires_grad, content
    match value:
        case _ if type(value) is list:
            return "list", *value
        case _ if type(value) is dict:
            return "dict", *value.items()
        case set() | frozenset():
            return "set", *sorted(value, key=repr)
        case ModuleType():
            return _module(value)
        case FunctionType():
            return _function(value)
        case CodeType():
            return value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_flags
        case type():
            members = {name: item for name, item in vars(value).items() if name not in _CLASS_BOOKKEEPING}
            named = "class", value.__qualname__
            return (
                (*named, value.__module__)
                if _of_a_library(value.__module__)
                else (*named, value.__bases__, members)
            )
        case MethodType():
            return value.__func__, value.__self__
        case BuiltinFunctionType():
            return value.__qualname__, getattr(value, "__self__", None)
        case staticmethod() | classmethod():
            return type(value), value.__func__
        case property():
            return value.fget, value.fset
        case cached_property():
            return (value.func,)
    return _pickled_parts(value)


def _pickled_parts(value: Any) -> tuple[Any, ...]:
    """What pickle would store. It refuses what has a life outside the process, such as an open file."""
    special = copyreg.dispatch_table.get(type(value))
    parts = special(value) if special else value.__reduce_ex__(4)
    if isinstance(parts, str):
        return parts, type(value), getattr(value, "__wrapped__", None)
    return tuple(tuple(part) if isinstance(part, Iterator) else part for part in parts)


def _of_a_library(module: str | None) -> bool:
    if (module or "").partition(".")[0] in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    return module != "__main__" and file is not None and is_library(file)


def _module(module: ModuleType) -> tuple[Any, ...]:
    if _of_a_library(module.__name__.partition(".")[0]):
        return "module", module.__name__
    return "module", {name: item for name, item in vars(module).items() if not name.startswith("__")}


def _function(function: FunctionType) -> tuple[Any, ...]:
    # A library's function may be a wrapper around the user's, or hold the user's values.
    held = tuple(cell.cell_contents for cell in function.__closure__ or ())
    if _of_a_library(function.__globals__.get("__name__")):
        return function.__module__, function.__qualname__, held
    steps = list(_instructions(function.__code__))
    read = sorted({step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
    imported = sorted({step.argval for step in steps if step.opname == "IMPORT_NAME"})
    return (
        *(function.__code__, function.__defaults__, function.__kwdefaults__, vars(function), held),
        {name: function.__globals__[name] for name in read if name in function.__globals__},
        [_imported(name) for name in imported],
    )


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _imported(name: str) -> Any:
    """What an import statement inside a function will find."""
    if _of_a_library(name) or ((spec := ordinary_module(name.partition(".")[0])) and not is_users(spec)):
        return name
    raise LookupError(f"{name} is the user's, and may not have been imported yet")
