"""Paths as users write them."""

import os
from pathlib import Path

from robustbench_nas.core.errors import InputError

PathLike = str | os.PathLike[str]


def user_path(written: str | os.PathLike[str], base: Path = Path()) -> Path:
    """`written`, from `base` and with ~ expanded. It need not exist, but it is safe to ask."""
    try:
        path = base / Path(written).expanduser()
        path.resolve().exists()
    except (OSError, RuntimeError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"{os.fspath(written)[:200]!r} cannot be a path: {reason}") from None
    return path
