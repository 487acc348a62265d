"""The errors that users see, and help with misspelt names."""

import errno
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import TYPE_CHECKING, TypeGuard

if TYPE_CHECKING:
    from pydantic import ValidationError


class InputError(ValueError):
    """Something that the user gave is wrong. The message says what, and how to put it right.

    >>> try:
    ...     rb.create_model("lenett", dataset="digits")
    ... except rb.InputError as error:
    ...     print(error)
    Unknown model 'lenett'. Did you mean 'lenet'?
    """


class PluginError(RuntimeError):
    """A plugin broke its contract. The message names it."""


class DeviceError(RuntimeError):
    """A device cannot run a network, or computes something else than the CPU. The message says where."""


class BrokenProofError(RuntimeError):
    """An attack has broken an image that was proved robust."""


class DivergedError(RuntimeError):
    """Training reached a loss or weights that are not finite."""


class UselessModelError(RuntimeError):
    """A training ran to its end, and gave a model that only guesses or has no robustness."""


class DiskFullError(OSError):
    """A file cannot be written, because the disk or the user's quota is full."""

    def __str__(self) -> str:
        place = f": {self.filename}" if self.filename else ""
        return (
            f"The disk is full ({self.strerror}{place}). Free some space, then run the same command to go "
            "on. What was stored before is kept."
        )


def is_disk_full(error: BaseException) -> TypeGuard[OSError]:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def explaining_full_disk(place: os.PathLike[str] | str | None = None) -> Iterator[None]:
    """Turns a full disk's `OSError` into a `DiskFullError`, which names the error's file or `place`."""
    try:
        yield
    except OSError as error:
        if isinstance(error, DiskFullError) or not is_disk_full(error):
            raise
        raise DiskFullError(error.errno, error.strerror, error.filename2 or error.filename or place) from None


def first_reason(error: "ValidationError") -> str:
    return error.errors()[0]["msg"].removeprefix("Value error, ")


def first_sentence(error: BaseException) -> str:
    """A library's message without its colour codes, and without its pages of advice to its own developers."""
    paragraph = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).strip().partition("\n\n")[0]
    sentence = re.split(r"(?<=[.!?])\s+(?=[A-Z(])", paragraph, maxsplit=1)[0]
    return " ".join(sentence.split()).rstrip(".:?!") + "."


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest valid name, or all of them if none is near."""
    names = sorted(valid)
    by_lower_case = {name.lower(): name for name in names}
    if nearest := get_close_matches(wrong.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    return f"Choose from: {', '.join(names)}." if names else "There are none to choose from."
