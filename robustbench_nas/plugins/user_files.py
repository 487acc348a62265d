"""Telling the user's files from libraries' files, hashing them, and noticing which ones some code reads."""

import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import FrameType
from typing import Any

from robustbench_nas.core.component import UsedFile
from robustbench_nas.core.digests import file_digest

_noticed: ContextVar[set[Path] | None] = ContextVar("noticed", default=None)
_written: set[Path] = set()
_hearers: list[Callable[[Path], None]] = []


@cache
def _library_folders() -> tuple[Path, ...]:
    # rbnas and torch may run from a checkout.
    packages = [
        Path(spec.origin).parent
        for spec in map(find_spec, ("robustbench_nas", "torch"))
        if spec and spec.origin
    ]
    return tuple(folder.resolve() for folder in (Path(sysconfig.get_path("stdlib")), *packages))


@cache
def is_library(file: str | Path) -> bool:
    """Whether `file` belongs to Python or to an installed package. Stage keys leave those out."""
    path = Path(file).resolve()
    installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return installed or any(path.is_relative_to(folder) for folder in _library_folders())


def used_file(path: Path) -> UsedFile:
    return UsedFile(name=path.name, digest=file_digest(path), path=str(path))


def in_order(files: Iterable[UsedFile]) -> tuple[UsedFile, ...]:
    return tuple(sorted(files, key=lambda used: (used.name, used.digest)))


def is_unchanged(path: Path, digest: str) -> bool:
    return path.is_file() and file_digest(path) == digest


@contextmanager
def files_read() -> Iterator[set[Path]]:
    """Collects the user's files that the block reads or imports, but not those that it writes."""
    _listen()
    noticed: set[Path] = set()
    token = _noticed.set(noticed)
    try:
        yield noticed
    finally:
        _noticed.reset(token)
        noticed -= {path for path in noticed if path in _written or not path.is_file()}
        notice(*noticed)


def notice(*paths: Path) -> None:
    if (noticed := _noticed.get()) is not None:
        noticed.update(paths)


def hear_opened_files(hearer: Callable[[Path], None]) -> None:
    _listen()
    _hearers.append(hearer)


def was_written(path: Path) -> bool:
    return path in _written


@cache
def _listen() -> None:
    sys.addaudithook(_hear)  # Such a hook cannot be removed, so it is added once.


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or _noticed.get() is None or isinstance(arguments[0], int):
        return
    path = Path(os.fsdecode(arguments[0])).absolute()
    if arguments[2] & (os.O_WRONLY | os.O_RDWR):
        _written.add(path)
    elif not is_library(path) and not _is_about_the_machine(path) and not _during_import(sys._getframe(1)):  # noqa: SLF001
        notice(path)
        for hearer in _hearers:
            hearer(path)


def _is_about_the_machine(path: Path) -> bool:
    """Devices, settings and caches would tie a key to one computer."""
    at_home = path.is_relative_to(Path.home()) and path.relative_to(Path.home()).as_posix().startswith(".")
    return at_home or path.parts[1:2] in (("dev",), ("etc",), ("proc",), ("sys",))


def _during_import(frame: FrameType | None) -> bool:
    """Whether a library opens the file as it is imported, which it does only once in a process."""
    while frame is not None:
        file = frame.f_code.co_filename
        if file.startswith("<frozen importlib"):
            return True
        if not file.startswith("<") and not is_library(file):
            return False
        frame = frame.f_back
    return False
