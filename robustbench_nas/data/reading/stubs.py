"""Rewriting a pickle so that `torch.load(weights_only=True)` reads past the objects in it.

That loader knows a part of protocol 2 alone, and sets items only on plain dicts. So allowing a stub for each
class is not enough. Here every container becomes a stub too, and gets its items as it would get its state.
"""

import pickle
import pickletools
import re
import uuid
from collections.abc import Iterator
from typing import IO, Any, ClassVar

import torch

_MAKES_TENSORS = re.compile(r"torch\.(\w+Storage|storage\.\w+|_utils\._rebuild_q?tensor\w*|per_\w+)")
_FINDS_A_CLASS = ("builtins.getattr", "__builtin__.getattr", "dill._dill._load_type")
_CONTAINERS = {"EMPTY_DICT": "builtins.dict", "EMPTY_LIST": "builtins.list", "EMPTY_SET": "builtins.list"}
# Each of these opcodes takes values from above an object. The other opcode packs those into a tuple.
_CHANGES = {
    **dict.fromkeys(("BUILD", "APPEND", "POP"), pickle.TUPLE1),
    **dict.fromkeys(("APPENDS", "ADDITEMS", "SETITEMS"), pickle.TUPLE),
    "SETITEM": pickle.TUPLE2,
}
_REPLACED = {"NEWOBJ_EX": pickle.TUPLE2 + pickle.REDUCE, "FROZENSET": pickle.TUPLE}


class Stub:
    """Stands in for an object of the class `name`, and only records what the pickle gives it."""

    name: ClassVar[str] = ""
    arguments: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]

    def __new__(cls, *arguments: Any) -> Any:
        if cls.name in _FINDS_A_CLASS:  # The pickle may call the result, so that must be an allowed class.
            return Stub
        if cls.name == "legacy_class":  # Before torch 1.6, a module's class was saved with its source.
            return arguments[1]
        stub = super().__new__(cls)
        stub.arguments, stub.state, stub.items = arguments, None, {}
        return stub

    def __setstate__(self, change: tuple[tuple[Any, ...], str]) -> None:
        values, opcode = change
        if opcode == "BUILD":
            (self.state,) = values
        elif opcode.startswith("SETITEM"):
            self.items.update(zip(values[::2], values[1::2], strict=True))
        elif opcode != "POP":
            self.items.update(enumerate(values, len(self.items)))

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items.values())


class Rewriter:
    """Rewrites pickles by disassembling them. Nothing that they name is imported or called."""

    def __init__(self) -> None:
        # The allowed globals belong to the whole process, so these must clash with nobody else's.
        self._module = f"stubs_{uuid.uuid4().hex}"
        self._stubs: dict[str, type[Stub]] = {"": Stub}

    @property
    def safe_globals(self) -> list[Any]:
        return [(stub, f"{self._module}.{name}") for name, stub in self._stubs.items()]

    def rewrite(self, file: IO[bytes]) -> bytes:
        """Rewrites the next pickle in `file`."""
        written: list[bytes | str] = []
        memo: dict[int, str | None] = {}
        mark = 0
        value: Any
        for opcode, value, _ in pickletools.genops(file):
            name = opcode.name
            if name.endswith("PUT") or name == "MEMOIZE":
                # A text is repeated wherever it is used, since it may be a part of a class's name.
                index = len(memo) if value is None else value
                memo[index] = written[-1] if isinstance(written[-1], str) else None
                written += [pickle.LONG_BINPUT + index.to_bytes(4, "little")] * (memo[index] is None)
            elif name.endswith("GET"):
                text = memo[value]
                written.append(pickle.LONG_BINGET + value.to_bytes(4, "little") if text is None else text)
            elif name.endswith("GLOBAL"):
                module, own = value.split(" ", 1) if value else (written.pop(-2), written.pop())
                written.append(self._global(module, own))
            elif name == "BINPERSID" and written[mark + 1 : mark + 2] == ["module"]:
                written[mark] = self._stub("legacy_class") + pickle.MARK
                written.append(pickle.REDUCE)
            elif name not in ("PROTO", "FRAME"):
                mark = len(written) if name == "MARK" else mark
                written.append(self._translated(opcode, value))
        return b"".join(_text(step) if isinstance(step, str) else step for step in written)

    def _translated(self, opcode: pickletools.OpcodeInfo, value: Any) -> bytes | str:
        if opcode.name in _CONTAINERS:
            return self._stub(_CONTAINERS[opcode.name]) + pickle.EMPTY_TUPLE + pickle.REDUCE
        if opcode.name in _CHANGES:
            return _CHANGES[opcode.name] + _text(opcode.name) + pickle.TUPLE2 + pickle.BUILD
        if value is None:
            return _REPLACED.get(opcode.name, opcode.code.encode("latin1"))
        if isinstance(value, int | float):
            return pickle.dumps(value, 2)[2:-1]
        return value if isinstance(value, str) else value.decode("latin1")

    def _global(self, module: Any, name: Any) -> bytes:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or _MAKES_TENSORS.fullmatch(f"{module}.{name}"):
            return pickle.GLOBAL + f"{module}\n{name}\n".encode()
        return self._stub(f"{module}.{name}")

    def _stub(self, name: str) -> bytes:
        if name not in self._stubs:
            self._stubs[name] = type("Stub", (Stub,), {"name": name})
        return pickle.GLOBAL + f"{self._module}\n{name}\n".encode()


def _text(text: str) -> bytes:
    encoded = text.encode(errors="surrogatepass")
    return pickle.BINUNICODE + len(encoded).to_bytes(4, "little") + encoded
