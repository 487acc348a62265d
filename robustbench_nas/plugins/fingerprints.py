"""Taking a Python object apart into its code, its values, and all that those refer to."""

import copyreg
import dis
import hashlib
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from robustbench_nas.plugins.imports import is_users, ordinary_module
from robustbench_nas.plugins.sources import PRIVATE
from robustbench_nas.plugins.user_files import is_library_module

_MOST_VALUES, _MOST_NAMES = 5_000_000, 200
_OF_THE_MACHINE = re.compile(rf"^/.*/|^(cpu|cuda|mps)(:\d+)?$|{PRIVATE}\w+")


def fingerprint(value: Any) -> str | None:
    """Hashes an object that has no file, but for its tensors of floats. None if a part cannot be read."""
    try:
        return Contents(value).hashes[""].hexdigest()[:16]
    except Exception:  # Objects refuse to be taken apart with errors of every kind.
        return None


class Contents:
    """Everything in some values is hashed, except tensors of floats, which other machines round otherwise."""

    def __init__(self, *values: Any) -> None:
        self.hashes: dict[str, Any] = defaultdict(hashlib.sha256)
        self.floats: dict[str, list[Any]] = defaultdict(list)
        # The objects are kept, so that no later one can have the same id.
        self._seen: dict[int, Any] = {}
        self._count = 0
        for value in values:
            self.add(value, "")

    def add(self, value: Any, part: str) -> None:
        self._count += 1
        if self._count > _MOST_VALUES:
            raise OverflowError
        if value is None or value is ... or isinstance(value, str | PurePath | complex | float | int):
            self._write(repr(value), part)
        elif isinstance(value, bytes | memoryview):
            self._write(f"{len(value)} bytes", part)
            self.hashes[part].update(value)
        elif type(value) is tuple:
            self._write(f"{len(value)} items", part)
            for item in value:
                self.add(item, part)
        elif id(value) in self._seen:
            self._write(f"again {self._seen[id(value)][0]}", part)
        else:
            self._seen[id(value)] = len(self._seen), value
            self.add(self._taken_apart(value, part), part)

    def _write(self, text: str, part: str) -> None:
        self.hashes[part].update(text.encode(errors="backslashreplace") + b"\0")

    def _taken_apart(self, value: Any, part: str) -> tuple[Any, ...]:
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            dense = (value.dequantize() if value.is_quantized else value.detach().to_dense()).cpu()
            self.floats[part] += [dense] * dense.is_floating_point()
            content = None if dense.is_floating_point() else dense.numpy(force=True)
            return str(value.dtype), tuple(value.shape), value.requires_grad, content
        if type(value).__module__ == "numpy" and getattr(getattr(value, "dtype", None), "kind", "") == "f":
            self.floats[part].append(value)
            return value.shape
        match value:
            case _ if type(value) is list:
                return "list", *value
            case _ if type(value) is dict:
                return "dict", *value.items()
            case set() | frozenset():
                return "set", *sorted(value, key=repr)
            case ModuleType() if is_library_module(value.__name__.partition(".")[0]):
                return "module", value.__name__
            case ModuleType():
                return "module", {name: item for name, item in vars(value).items() if name[:2] != "__"}
            case FunctionType():
                return self._function(value)
            case CodeType():
                return value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_flags
            case type() if is_library_module(value.__module__):
                return "class", value.__qualname__, value.__module__
            case type():
                members = vars(value).items()
                own = {name: item for name, item in members if callable(item) or not _is_pythons(name)}
                return "class", value.__qualname__, value.__bases__, own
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
        # The rest is what pickle would store. It refuses what lives outside the process, as a lock does.
        special = copyreg.dispatch_table.get(type(value))
        parts = special(value) if special else value.__reduce_ex__(4)
        if isinstance(parts, str):
            return parts, type(value), getattr(value, "__wrapped__", None)
        return tuple(tuple(part) if isinstance(part, Iterator) else part for part in parts)

    def _function(self, function: FunctionType) -> tuple[Any, ...]:
        # A library's function may be a wrapper around the user's, or hold the user's values.
        held = tuple(cell.cell_contents for cell in function.__closure__ or ())
        if is_library_module(function.__globals__.get("__name__")):
            return function.__module__, function.__qualname__, held
        steps = list(_instructions(function.__code__))
        read = sorted({step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
        return (
            *(self._code(function.__code__, steps), function.__defaults__, function.__kwdefaults__),
            vars(function),
            dict(zip(function.__code__.co_freevars, held, strict=True)),
            {name: function.__globals__[name] for name in read if name in function.__globals__},
        )

    def _code(self, code: CodeType, steps: list[dis.Instruction]) -> CodeType | None:
        for name in (step.argval for step in steps if step.opname == "IMPORT_NAME"):
            spec = None if is_library_module(name) else ordinary_module(name.partition(".")[0])
            if not (is_library_module(name) or (spec and not is_users(spec))):
                raise LookupError(f"{name} is the user's, and may not have been imported yet")
        return code


class State(Contents):
    """The values alone, by the names that hold them, without what tells one machine from another."""

    def __init__(self, *values: Any) -> None:
        self.texts: set[str] = set()
        """Those among the values, and those that are written in their code."""
        self._folders = {Path()}
        super().__init__(*values)

    @property
    def files(self) -> set[Path]:
        """The files that the texts name, from the current folder or from that of the code."""
        paths = (folder / text for folder in self._folders for text in self.texts)
        files = filter(os.path.isfile, paths)  # Unlike a path's method, it takes a text of any length.
        return {file.resolve() for file in files if os.access(file, os.R_OK)}

    def add(self, value: Any, part: str) -> None:
        if isinstance(value, float):
            self.floats[part].append(value)
        elif type(value) is tuple and len(value) > _MOST_NAMES and all(type(item) is float for item in value):
            self.floats[part].append(value)
            self._write(f"{len(value)} floats", part)
        elif isinstance(value, str | PurePath):
            self.texts.add(str(value))
            self._write(_OF_THE_MACHINE.sub("", str(value)), part)
        elif value is not os.environ and type(value).__name__ != "device":
            with suppress(Exception):  # What cannot be read, such as a lock, counts by its effect alone.
                super().add(value, part)

    def _taken_apart(self, value: Any, part: str) -> tuple[Any, ...]:
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.nn.Module):
            # Hooks are numbered through the whole process. Each release of torch adds empty attributes.
            own = {name: item for name, item in vars(value).items() if not name.startswith("rbnas_")}
            own |= {name: list(own[name].values()) for name in own if re.fullmatch(r"_\w+_hooks\w*", name)}
            return type(value), {name: item for name, item in own.items() if not _is_empty(item)}
        if type(value) is dict and len(value) <= _MOST_NAMES and all(type(key) is str for key in value):
            for name, item in value.items():
                self.add(item, name if name.isidentifier() else part)
        elif type(value) is dict:
            return tuple(value), tuple(value.values())
        else:
            return tuple(value) if type(value) is list else super()._taken_apart(value, part)
        return tuple(value)

    def _code(self, code: CodeType, steps: list[dis.Instruction]) -> None:
        """Its source is hashed elsewhere, and each version of Python compiles that in another way."""
        constants = (step.argval for step in steps if step.opcode in dis.hasconst)
        written = (item for one in constants for item in (one if type(one) is tuple else [one]))
        self.texts.update(item for item in written if isinstance(item, str))
        self._folders.add(Path(code.co_filename).parent)


def _is_pythons(name: str) -> bool:
    return name.startswith("__") or name == "_abc_impl"


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, list | dict | set) and not value)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
