"""Noting the files and environment variables that the user's code reads while a stage runs."""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from types import FrameType

from robustbench_nas.core.records import Reads
from robustbench_nas.plugins.user_files import files_read, hear_opened_files, is_library, was_written

_noted: ContextVar[tuple[set[Path], set[str]] | None] = ContextVar("noted", default=None)


@contextmanager
def noting_reads() -> Iterator[Callable[[], Reads]]:
    """It gives a function that tells what has been read, and not written, so far."""
    _listen()
    files, variables = set[Path](), set[str]()
    token = _noted.set((files, variables))
    try:
        with files_read():
            yield lambda: Reads.now((str(file) for file in files if not was_written(file)), variables)
    finally:
        _noted.reset(token)
        if outer := _noted.get():
            outer[0].update(files)
            outer[1].update(variables)


def note(reads: Reads) -> None:
    """Those of work that the running stage reuses."""
    if noted := _noted.get():
        noted[0].update(map(Path, reads.files))
        noted[1].update(reads.variables)


class _Environment(type(os.environ)):  # type: ignore[misc]
    """Python has no audit event for reading a variable."""

    def __getitem__(self, name: str) -> str:
        if (noted := _noted.get()) and _is_users_call(inspect.currentframe(), through_libraries=False):
            noted[1].add(name)
        return super().__getitem__(name)


@cache
def _listen() -> None:
    hear_opened_files(_note_file)
    # It shares the variables with the object that it replaces.
    environment = object.__new__(_Environment)
    for name, value in vars(os.environ).items():
        setattr(environment, name, value)
    vars(os)["environ"] = environment


def _note_file(path: Path) -> None:
    if (noted := _noted.get()) and _is_users_call(inspect.currentframe(), through_libraries=True):
        noted[0].add(path)


def _is_users_call(frame: FrameType | None, *, through_libraries: bool) -> bool:
    """A library opens a file on the user's behalf, but reads variables for its own sake."""
    while frame := frame and frame.f_back:
        module, file = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
        if frame.f_code.co_name in ("copy", "__iter__") and module in ("os", "collections.abc"):
            return False  # All variables are copied for a child process, and most differ from shell to shell.
        if module in (__name__, "robustbench_nas.plugins.user_files", "os", "collections.abc"):
            continue
        if module == "__main__" or not (file.startswith("<") or is_library(file)):
            return True
        if module.startswith("robustbench_nas") or not through_libraries:
            break
    return False
