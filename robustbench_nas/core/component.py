"""A plugin with all its options settled."""

from typing import Any

from robustbench_nas.core.values import Frozen


class Component(Frozen):
    name: str
    options: dict[str, Any] = {}  # noqa: RUF012 - pydantic copies defaults
    version: str = "1"
    """Changes when the same options could give other numbers. For a user's file, a hash of it."""
    path: str | None = None
    """Where a user's file or folder is. Stage keys leave it out."""
