"""Reading a file of `torch.save` without running, or even looking for, any code that it names.

`weights_only=True` refuses a whole file for one object of a class that it doesn't know. Such a file is parsed
into inert notes on each object. Only the notes on its tensors then go to `torch.load`, in a new pickle.
"""

import io
import pickle
import sys
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np
import torch

from robustbench_nas.core.errors import InputError

_OLD_FORMAT_HEADERS = 3


def read_saved(path: Path) -> Any:
    """Tensors, in dicts, lists and tuples. Any other object becomes a dict of its attributes and items.

    A whole module, or a TorchScript one, becomes its state dict. Arrays of numbers become tensors.
    """
    _refuse_damaged(path)
    with warnings.catch_warnings(action="ignore"):
        with suppress(Exception):
            # torch would pass TorchScript on to its compiler.
            if not is_torchscript(path):
                return _load(path)
        try:
            return _read_as_notes(path)
        except Exception:
            raise InputError(f"{path} is cut short, or is not a file that torch.save wrote.") from None


def is_torchscript(path: Path) -> bool:
    return "constants.pkl" in archive_entries(path)


def archive_entries(path: Path) -> set[str]:
    """The files in an archive of torch's, which keeps them all in one folder."""
    if not zipfile.is_zipfile(path):
        return set()
    with _archive(path) as archive:
        return {name.partition("/")[2] for name in archive.namelist()}


class DamagedError(InputError):
    """An archive's index or checksums show that it is not as it was written."""


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, OSError, RuntimeError) as error:
        raise DamagedError(f"{path} is damaged ({error}). Copy or save it again.") from None


def _refuse_damaged(path: Path) -> None:
    """torch does not test the checksums. It can also be told to write none."""
    if zipfile.is_zipfile(path):
        with _archive(path) as archive:
            for member in (member for member in archive.infolist() if member.CRC):
                with archive.open(member) as file:
                    while file.read(2**24):
                        pass


def _load(file: Path | IO[bytes]) -> Any:
    return torch.load(file, map_location="cpu", weights_only=True)


class _Note:
    """What a pickle says to do with one class or function. Each name gets a subclass."""

    module: ClassVar[str] = ""
    name: ClassVar[str] = ""
    arguments: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]

    def __new__(cls, *arguments: Any, **_: Any) -> "_Note":
        note = super().__new__(cls)
        note.arguments, note.state, note.items = arguments, None, {}
        return note

    def __call__(self, *arguments: Any) -> "_Note":
        return _Note(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def extend(self, values: Iterable[Any]) -> None:
        self.items.update(list(enumerate(values, len(self.items))))


class _Storage(_Note):
    """Its argument says where in the file a tensor's numbers are."""


class _Parser(pickle.Unpickler):
    """It imports nothing, and the only thing that a pickle can make it call is `_Note`."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self.storages: list[_Storage] = []

    def find_class(self, module: str, name: str) -> type[_Note]:
        return type("Note", (_Note,), {"module": module, "name": name})

    def persistent_load(self, place: Any) -> _Note:
        if place[0] != "storage":  # The old format also keeps each module's class, with its source.
            return place[1]
        self.storages.append(storage := _Storage(place))
        return storage


def _read_as_notes(path: Path) -> Any:
    rewritten = io.BytesIO()
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as old, zipfile.ZipFile(rewritten, "w") as new:
            folder = old.namelist()[0].partition("/")[0]
            content, tensors, cleaned = _parsed(io.BytesIO(old.read(f"{folder}/data.pkl")))
            new.writestr(f"{folder}/data.pkl", cleaned)
            for name in old.namelist():
                if name.partition("/")[2].startswith(("data/", "version", ".data/version", "byteorder")):
                    new.writestr(name, old.read(name))
    else:
        with path.open("rb") as file:
            for _ in range(_OLD_FORMAT_HEADERS):
                pickle.dump(_Parser(file).load(), rewritten, protocol=2)
            content, tensors, cleaned = _parsed(file)
            rewritten.write(cleaned)
            pickle.dump(_Parser(file).load(), rewritten, protocol=2)
            rewritten.write(file.read())
    rewritten.seek(0)
    loaded, _ = _load(rewritten)
    return _plain(content, {id(note): tensor for note, tensor in zip(tensors, loaded, strict=True)})


def _parsed(file: IO[bytes]) -> tuple[Any, list[_Note], bytes]:
    """The notes, those of them that are tensors, and a pickle of only these and of every storage."""
    parser, cleaned = _Parser(file), io.BytesIO()
    content = parser.load()
    tensors, waiting, seen = [], [content], set()
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        if _is_tensor(value):
            tensors.append(value)
        elif isinstance(value, _Note):
            waiting += [value.arguments, value.state, value.items]
        elif isinstance(value, dict | list | tuple):
            waiting += value.values() if isinstance(value, dict) else value
    _TensorWriter(cleaned, protocol=2).dump((_real(tensors), _real(parser.storages)))
    return content, tensors, cleaned.getvalue()


def _is_tensor(value: Any) -> bool:
    return (
        isinstance(value, _Note)
        and value.module == "torch._utils"
        and value.name.startswith(("_rebuild_tensor", "_rebuild_qtensor"))
    )


class _Call:
    def __init__(self, function: Any, arguments: tuple[Any, ...]) -> None:
        self.function, self.arguments = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


class _TensorWriter(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        return _real(value.arguments[0]) if isinstance(value, _Storage) else None


def _real(value: Any) -> Any:
    """A tensor's note with torch's own names in it, only to be pickled again. `torch.load` vets them."""
    if isinstance(value, list | tuple):
        return type(value)(map(_real, value))
    if isinstance(value, type):
        note: Any = value
        assert note.module in ("torch", "torch._utils", "torch.storage")
        return vars(sys.modules[note.module])[note.name]
    if _is_tensor(value):
        return _Call(_real(type(value)), _real(value.arguments))
    # The only other object in a tensor is its empty dict of hooks.
    return {} if isinstance(value, _Note) and not isinstance(value, _Storage) else value


def _plain(value: Any, done: dict[int, Any]) -> Any:
    if isinstance(value, type):
        note: Any = value
        is_dtype = note.module == "torch" and isinstance(vars(torch).get(note.name), torch.dtype)
        return vars(torch)[note.name] if is_dtype else None
    if not isinstance(value, _Note | dict | list | tuple):
        return value
    if id(value) not in done:
        done[id(value)] = None  # An object that holds itself finds this.
        if isinstance(value, _Note):
            done[id(value)] = _plain_note(value, done)
        elif isinstance(value, dict):
            done[id(value)] = {key: _plain(item, done) for key, item in value.items()}
        else:
            done[id(value)] = type(value)(_plain(item, done) for item in value)
    return done[id(value)]


def _plain_note(note: _Note, done: dict[int, Any]) -> Any:
    if note.module.partition(".")[0] == "numpy":
        try:
            return _from_numpy(note)
        except (TypeError, ValueError, LookupError, AttributeError):  # It holds no numbers.
            return None
    if note.name.startswith("_rebuild_parameter"):
        return _plain(note.arguments[0], done)
    arguments, state, items = (_plain(part, done) for part in (note.arguments, note.state, note.items))
    attributes = state if isinstance(state, dict) else {}
    if "training" in attributes and ("_modules" in attributes or note.module.startswith("__torch__")):
        return _state_dict(attributes)
    if items or attributes:
        return items or attributes
    return arguments[0] if len(arguments) == 1 else arguments


def _state_dict(attributes: dict[str, Any]) -> dict[str, Any]:
    """Of a module whose parts are state dicts already. TorchScript has them all as plain attributes."""
    if "_modules" in attributes:
        unsaved = attributes.get("_non_persistent_buffers_set") or ()
        parts = attributes["_parameters"] | attributes["_buffers"] | attributes["_modules"]
        attributes = {name: value for name, value in parts.items() if name not in unsaved}
    state: dict[str, Any] = {}
    for name, value in attributes.items():
        if isinstance(value, Mapping):
            state |= {f"{name}.{key}": tensor for key, tensor in value.items()}
        elif isinstance(value, torch.Tensor):
            state[name] = value
    return state


def _from_numpy(note: _Note) -> torch.Tensor:
    if note.name == "scalar":
        (dtype, content), shape, is_fortran = note.arguments, (), False
    elif note.name == "_frombuffer":
        content, dtype, shape, order = note.arguments
        is_fortran = order == "F"
    else:
        _, shape, dtype, is_fortran, content = note.state
    if isinstance(content, _Note):  # Protocol 2 writes bytes as a call that encodes a text.
        content = content.arguments[0]
    numbers = np.frombuffer(
        content.encode("latin1") if isinstance(content, str) else content,
        np.dtype(str(dtype.arguments[0])).newbyteorder(dtype.state[1]),
    )
    native = numbers.astype(numbers.dtype.newbyteorder("="))
    return torch.from_numpy(native.reshape(shape, order="F" if is_fortran else "C"))
