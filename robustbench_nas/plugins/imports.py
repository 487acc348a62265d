"""Following a module's import statements, without running any, to find all the code that it can reach."""

import ast
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import ModuleSpec, all_suffixes
from importlib.util import find_spec
from pathlib import Path

from robustbench_nas.plugins.user_files import is_library

Finder = Callable[[str], ModuleSpec | None]
"""Gives a top-level module, or None if it is not to be followed."""


def reachable_files(files: Iterable[Path], find: Finder) -> set[Path]:
    """`files` and all that they import, at their top or inside a function."""
    reached, waiting = set(), list(files)
    while waiting:
        if (file := waiting.pop().resolve()) not in reached and file.is_file():
            reached.add(file)
            for level, name in imports_of(file):
                waiting += _relative(file, level, name) if level else module_files(name, find)
    return reached


def module_files(name: str, find: Finder) -> list[Path]:
    """The files that importing the dotted `name` runs."""
    top, *rest = name.split(".")
    if (spec := find(top)) is None:
        return []
    own = [Path(spec.origin)] if spec.has_location and spec.origin else []
    return own + [
        file for folder in spec.submodule_search_locations or () for file in _below(Path(folder), rest)
    ]


def ordinary_module(name: str) -> ModuleSpec | None:
    """What a plain `import name` would find."""
    with suppress(ValueError, ImportError):
        return None if name in sys.stdlib_module_names else find_spec(name)
    return None


def is_users(spec: ModuleSpec) -> bool:
    places = [spec.origin] if spec.has_location and spec.origin else spec.submodule_search_locations or ()
    return any(not is_library(place) for place in places)


def imports_of(file: Path) -> tuple[tuple[int, str], ...]:
    """The number of leading dots and the dotted name of everything that `file` imports."""
    return _imports(file.read_bytes()) if file.suffix == ".py" else ()


@lru_cache(1024)
def _imports(source: bytes) -> tuple[tuple[int, str], ...]:
    found = []
    with suppress(SyntaxError, ValueError):  # Python reports it, should the file ever be imported.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                found += [(0, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                start = f"{node.module}." if node.module else ""
                found += [(node.level, start + alias.name) for alias in node.names]
    return tuple(found)


def _relative(file: Path, level: int, name: str) -> list[Path]:
    package = file.parents[min(level, len(file.parents)) - 1]
    return [package / "__init__.py", *_below(package, name.split("."))]


def _below(folder: Path, names: list[str]) -> Iterator[Path]:
    """The files that each step of a dotted name could be. The last name may be a function, and no file."""
    for name in names:
        yield from (folder / (name + suffix) for suffix in all_suffixes() if suffix != ".pyc")
        folder = folder / name
        yield folder / "__init__.py"
