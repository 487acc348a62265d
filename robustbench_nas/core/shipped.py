"""Data folders that ship with the package."""

import tomllib
from pathlib import Path
from typing import Any, Literal

from robustbench_nas.core.errors import InputError, suggest

_PACKAGE = Path(__file__).resolve().parents[1]


def shipped(folder: Literal["benchmarks", "registry"]) -> Path:
    """The folder inside an installed wheel, or at the top of a checkout."""
    installed = _PACKAGE / "_data" / folder
    return installed if installed.is_dir() else _PACKAGE.parent / folder


def built_in_grids() -> dict[str, Path]:
    return {
        path.stem: path for path in sorted(shipped("benchmarks").glob("*.toml")) if path.stem != "published"
    }


def published_tables() -> dict[str, Any]:
    return tomllib.loads((shipped("benchmarks") / "published.toml").read_text(encoding="utf-8"))


def published_table(name: str) -> dict[str, Any]:
    tables = published_tables()
    if name not in tables:
        raise InputError(f"There are no published figures called {name!r}. {suggest(name, tables)}")
    return tables[name]
