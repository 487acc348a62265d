"""Lengths of time, as people write them."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?) *(d(?:ays?)?|h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?) *"


def _parsed(value: Any) -> Any:
    """A number is seconds. A text needs its unit, since 15 could as well be minutes."""
    if type(value) in (int, float):
        return value
    if not (isinstance(value, str) and re.fullmatch(f"(?:{_PART})+", text := value.strip().lower())):
        raise ValueError("write it with a unit, like 90s, 15m or 1h30m")
    return sum(float(number) * _SECONDS[unit[0]] for number, unit in re.findall(_PART, text))


Duration = Annotated[float, BeforeValidator(_parsed), Field(gt=0, le=365 * _SECONDS["d"])]


def in_words(seconds: float) -> str:
    unit = next((unit for unit in "hm" if seconds >= 2 * _SECONDS[unit]), "s")
    return f"{round(seconds / _SECONDS[unit], 1 if unit == 'h' else 0):g}{unit}"
