"""Pixels that files hold in other ways than 8 bits for each of red, green and blue."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.results import ResultWarning
from robustbench_nas.core.values import Count
from robustbench_nas.core.warning_codes import Code

Background = Literal["white", "black", "ignore"]
BackgroundOption = Background | None
BitsOption = Annotated[Count, Field(le=16)] | None

_FULL_DEPTH = 16
_USUAL_DEPTHS = (8, 10, 12)


def guess_bits(highest: int) -> tuple[int, list[ResultWarning]]:
    """Finds how many of the 16 bits are in use. Cameras and scanners often fill only the lower ones."""
    if highest >= 2 ** (_FULL_DEPTH - 2):
        return _FULL_DEPTH, []
    bits = next((bits for bits in _USUAL_DEPTHS if highest < 2**bits), _FULL_DEPTH)
    message = (
        f"The images have room for 16 bits, but the brightest pixel seen is {highest}. They were read as "
        f"{bits}-bit images, in which {2**bits - 1} is white. Add :bits=N to the dataset's path to say which."
    )
    return bits, [Code.BIT_DEPTH(message)]


def in_unit_range(values: np.ndarray, bits: int, source: object) -> np.ndarray:
    low, high = int(values.min()), int(values.max())
    if low < 0 or high >= 2**_FULL_DEPTH:
        raise InputError(
            f"{source} has pixels from {low} to {high}, so black and white are unknown. "
            "Save it with 8 or 16 bits and no sign."
        )
    if high >= 2**bits:
        raise InputError(
            f"{source} has a pixel of {high}, more than {bits} bits hold. "
            f"Add :bits={high.bit_length()} or more to the dataset's path."
        )
    return values / np.float32(2**bits - 1)


def on_background(
    pixels: np.ndarray, white: float, background: Background | None, source: object
) -> np.ndarray:
    """Returns `pixels` without their last channel, which is alpha."""
    colour, alpha = pixels[..., :-1], pixels[..., -1:]
    if background is None and (alpha < white).any():
        raise InputError(
            f"{source} has transparent pixels. Say what the model is to see there: add :background=white or "
            ":background=black to the dataset's path, or :background=ignore to drop alpha, "
            "as torchvision does."
        )
    if background in (None, "ignore"):
        return colour
    behind = white if background == "white" else 0
    mixed = behind + (colour - np.float32(behind)) * (alpha / np.float32(white))
    return mixed.round().astype(np.uint8) if pixels.dtype == np.uint8 else mixed
