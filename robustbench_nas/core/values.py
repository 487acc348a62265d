"""The base of every stored value, and number types that accept fractions."""

import fractions
import hashlib
import json
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Frozen(BaseModel):
    """An immutable JSON value that refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def parse_number(value: Any) -> float:
    """0.3, "0.3" or "8/255" as a float."""
    try:
        if isinstance(value, bool):
            raise TypeError
        return float(
            fractions.Fraction(value.replace(" ", "")) if isinstance(value, str) and "/" in value else value
        )
    except (TypeError, ValueError, ZeroDivisionError, OverflowError):
        raise ValueError(f"{value!r} is not a number; write it like 0.3 or 8/255") from None


def _not_a_truth_value(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("a whole number is needed")
    return value


Number = Annotated[float, BeforeValidator(parse_number), Field(allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_not_a_truth_value)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_a_truth_value)]


def digest(value: Any) -> str:
    """Sixteen hex digits that identify a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def derive_seed(seed: int, *names: str | int) -> int:
    """The seed, below 2**63, of the random stream called `names`."""
    return int(digest([seed, *names]), 16) >> 1
