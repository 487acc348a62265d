"""The errors that users see, and help with misspelt names."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class InputError(ValueError):
    """Something that the user gave is wrong. The message says what, and how to cure it.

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


def first_reason(error: "ValidationError") -> str:
    return error.errors()[0]["msg"].removeprefix("Value error, ")


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or all of them if none is near."""
    names = sorted(valid)
    by_lower_case = {name.lower(): name for name in names}
    if nearest := get_close_matches(wrong.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    return f"Choose from: {', '.join(names)}." if names else "There are none to choose from."
