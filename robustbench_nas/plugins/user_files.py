"""Telling the user's files from libraries' files, and hashing them."""

import sys
import sysconfig
from collections.abc import Iterable
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from robustbench_nas.core.component import UsedFile
from robustbench_nas.core.digests import file_digest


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


def is_library_module(name: str | None) -> bool:
    if (name or "").partition(".")[0] in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(name or ""), "__file__", None)
    return name != "__main__" and file is not None and is_library(file)


def used_files(paths: Iterable[Path]) -> tuple[UsedFile, ...]:
    files = (UsedFile(name=path.name, digest=file_digest(path), path=str(path)) for path in paths)
    return tuple(sorted(files, key=lambda used: (used.name, used.digest)))
