"""Data folders that ship with the package."""

from pathlib import Path
from typing import Literal

_PACKAGE = Path(__file__).resolve().parents[1]


def shipped(folder: Literal["benchmarks", "registry"]) -> Path:
    """The folder inside an installed wheel, or at the top of a checkout."""
    installed = _PACKAGE / "_data" / folder
    return installed if installed.is_dir() else _PACKAGE.parent / folder
