"""Repeating a table's rows for each value of a number."""

from collections.abc import Sequence
from typing import Any

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.manifest import Row, SweepPoint

PLACEHOLDER = "{x}"


def substituted(value: Any, x: float) -> Any:
    """Returns `value`, with the number `x` in place of each placeholder in its texts."""
    if isinstance(value, dict):
        return {key: substituted(inner, x) for key, inner in value.items()}
    if isinstance(value, list):
        return [substituted(inner, x) for inner in value]
    if isinstance(value, str):
        return value.replace(PLACEHOLDER, str(int(x) if x.is_integer() else x))
    return value


def check_sweep_changes(rows: Sequence[Row]) -> None:
    """Refuses a sweep that changes nothing, which would show one result under several values."""
    seen: dict[tuple[str, ...], SweepPoint] = {}
    for row in rows:
        stages = (row.runs[0].clean, *row.runs[0].attacks.values())
        if row.sweep and (other := seen.setdefault(stages, row.sweep)) != row.sweep:
            raise InputError(
                f"{row.network} is the same at {other} and {row.sweep}: nothing changes along the sweep. "
                f"Write {PLACEHOLDER} for its value, in a key that no profile or --set replaces."
            )
