"""Repeating a table's rows for each value of a number."""

from typing import Any

PLACEHOLDER = "{x}"


def substituted(value: Any, x: float) -> Any:
    """`value`, with the number `x` in place of each placeholder in its texts."""
    if isinstance(value, dict):
        return {key: substituted(inner, x) for key, inner in value.items()}
    if isinstance(value, list):
        return [substituted(inner, x) for inner in value]
    if isinstance(value, str):
        return value.replace(PLACEHOLDER, str(int(x) if x.is_integer() else x))
    return value
