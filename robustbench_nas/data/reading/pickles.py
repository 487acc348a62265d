"""Reading a file of `torch.save` with `weights_only=True`, whatever objects it holds beside its tensors."""

import io
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from robustbench_nas.core.errors import InputError
from robustbench_nas.data.reading.stubs import Rewriter, Stub

# Before torch 1.6, a file had three headers, the content and a list of storages, and then the numbers.
_PICKLES_OF_OLD_FORMAT = 5


def read_saved(path: Path) -> Any:
    """Returns tensors in dicts, lists and tuples. Any other object becomes a dict of its attributes or items.

    A whole module, or a TorchScript one, becomes its state dict. Arrays of numbers become tensors.
    """
    _refuse_damaged(path)
    with warnings.catch_warnings(action="ignore"):
        with suppress(Exception):
            # torch would pass TorchScript on to its compiler.
            if not is_torchscript(path):
                return _load(path)
        try:
            return _plain(_load_with_stubs(path), {})
        except Exception:
            raise InputError(f"{path} is cut short, or is not a file that torch.save wrote.") from None


def is_torchscript(path: Path) -> bool:
    return "constants.pkl" in archive_entries(path)


def archive_entries(path: Path) -> set[str]:
    """Lists the files in an archive of torch's, which keeps them all in one folder."""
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
    """Tests the file's checksums, which torch does not. torch can also be told to write none."""
    if zipfile.is_zipfile(path):
        with _archive(path) as archive:
            for member in (member for member in archive.infolist() if member.CRC):
                with archive.open(member) as file:
                    while file.read(2**24):
                        pass


def _load(file: Path | IO[bytes]) -> Any:
    return torch.load(file, map_location="cpu", weights_only=True)


def _load_with_stubs(path: Path) -> Any:
    rewriter, copy = Rewriter(), io.BytesIO()
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as old, zipfile.ZipFile(copy, "w") as new:
            for name in old.namelist():
                if (entry := name.partition("/")[2]) == "data.pkl":
                    new.writestr(name, rewriter.rewrite(io.BytesIO(old.read(name))))
                elif entry.startswith(("data/", "version", ".data/version", "byteorder")):
                    new.writestr(name, old.read(name))
    else:
        with path.open("rb") as file:
            copy.writelines([*(rewriter.rewrite(file) for _ in range(_PICKLES_OF_OLD_FORMAT)), file.read()])
    copy.seek(0)
    with torch.serialization.safe_globals(rewriter.safe_globals):
        return _load(copy)


def _plain(value: Any, done: dict[int, Any]) -> Any:
    if isinstance(value, tuple):
        return tuple(_plain(item, done) for item in value)
    if isinstance(value, torch.Tensor):
        return done.setdefault(id(value), value.detach())  # This drops the stub that stands for its hooks.
    if isinstance(value, Stub) and id(value) not in done:
        done[id(value)] = None  # An object that holds itself finds this.
        done[id(value)] = _plain_stub(value, done)
    return None if isinstance(value, type) else done.get(id(value), value)


def _plain_stub(stub: Stub, done: dict[int, Any]) -> Any:
    if stub.name.startswith("numpy."):
        try:
            return _from_numpy(stub)
        except (TypeError, ValueError, LookupError, AttributeError):  # It holds no numbers.
            return None
    items = {key: _plain(item, done) for key, item in stub.items.items()}
    if stub.name == "builtins.list":
        return list(items.values())
    arguments, state = _plain(stub.arguments, done), _plain(stub.state, done)
    if stub.name == "collections.OrderedDict":  # Python 2 wrote its items as an argument.
        return dict(*arguments) | items
    attributes = state if isinstance(state, dict) else {}
    if "training" in attributes and ("_modules" in attributes or stub.name.startswith("__torch__")):
        return _state_dict(attributes)
    if items or attributes or not arguments:
        return items or attributes
    return arguments[0] if len(arguments) == 1 or "._rebuild_parameter" in stub.name else arguments


def _state_dict(attributes: dict[str, Any]) -> dict[str, Any]:
    """Joins a module's parts, which are state dicts already. TorchScript has them as plain attributes."""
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


def _from_numpy(stub: Stub) -> torch.Tensor:
    if stub.name.endswith(".scalar"):
        (dtype, content), shape, is_fortran = stub.arguments, (), False
    elif stub.name.endswith("._frombuffer"):
        content, dtype, shape, order = stub.arguments
        is_fortran = order == "F"
    else:
        _, shape, dtype, is_fortran, content = stub.state
    # Protocol 2 writes bytes as a call that encodes a text.
    text = content.arguments[0] if isinstance(content, Stub) else content
    numbers = np.frombuffer(text.encode("latin1"), np.dtype(dtype.arguments[0]).newbyteorder(dtype.state[1]))
    native = numbers.astype(numbers.dtype.newbyteorder("="))
    return torch.from_numpy(native.reshape(shape, order="F" if is_fortran else "C"))
