"""From an image file to pixels of one size."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import ExifTags, Image, ImageOps

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.results import ResultWarning
from robustbench_nas.data.reading.pixels import (
    Background,
    guess_bits,
    in_unit_range,
    on_background,
)

_HEADERS_READ = 1000
_LARGEST_UNRESIZED = 512
# ImageNet's convention: the shorter side to 256, then the central 224.
_PHOTO_SIDE, _PHOTO_CROP = 224, 0.875
_MOST_ELONGATED = 200
_MOST_PIXELS_RESIZED = 2**28
# EXIF orientations from 2 up mirror or turn the image. From 5 up they swap its sides.
_TURNED, _ON_ITS_SIDE = range(2, 9), range(5, 9)

Interpolation = Literal["bilinear", "bicubic"]


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except InputError:
        raise
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path} ({error}). Replace or remove it.") from None


@dataclass(frozen=True)
class Decoder:
    """Turns a file into pixels. Its `repr` and `unusual_steps` are part of the images' fingerprint."""

    channels: int
    height: int
    width: int
    crop: float | None
    """The fraction of the shorter side that a central square keeps. With None, images must have the size."""
    upright: bool = field(default=False, repr=False)
    bits: int = field(default=16, repr=False)
    background: Background | None = field(default=None, repr=False)
    interpolation: Interpolation = field(default="bilinear", repr=False)
    found_turned: bool = field(default=False, repr=False)
    """Whether the sample of the files had a photograph that must be turned upright."""

    def __call__(self, path: Path) -> np.ndarray:
        """Returns uint8 pixels with the channels first."""
        with opened(path) as image:
            if self.crop:
                _check_resizable(image, path, round(self.width / self.crop))
            if self.orientation(image):
                image = ImageOps.exif_transpose(image)
            image = eight_bit(image, path, self.bits)
            image = self.opaque(image, path)
            image = image.convert("L" if self.channels == 1 else "RGB")
        if self.crop:
            image = _central_square(image, self.width, self.crop, self.interpolation)
        elif image.size != (self.width, self.height):
            raise InputError(
                f"{path} is {image.width}x{image.height}, but others are {self.width}x{self.height}. "
                "To resize them all, add :size=N to the folder's name."
            )
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)

    def opaque(self, image: Image.Image, path: Path) -> Image.Image:
        if self.background == "ignore" or not image.has_transparency_data:
            return image
        return Image.fromarray(on_background(np.asarray(image.convert("RGBA")), 255, self.background, path))

    @property
    def unusual_steps(self) -> list[str]:
        steps = {
            "turned": self.found_turned,
            f"{self.bits} bits": self.bits != 16,
            f"on {self.background}": self.background in ("white", "black"),
            self.interpolation: self.interpolation != "bilinear",
        }
        return [step for step, is_taken in steps.items() if is_taken]

    def upright_size(self, image: Image.Image) -> tuple[int, int]:
        return (image.height, image.width) if self.orientation(image) in _ON_ITS_SIDE else image.size

    def orientation(self, image: Image.Image) -> int:
        """Returns 0 if the image is to stay as it is stored."""
        # Without this check, Pillow would decode a whole PNG to look for the tag.
        if not self.upright or "exif" not in image.info:
            return 0
        tag = image.getexif().get(ExifTags.Base.Orientation, 0)
        return tag if tag in _TURNED else 0


def choose_decoder(
    files: Sequence[Path],
    *,
    size: int | None,
    crop: float | None,
    channels: int | None,
    upright: bool,
    bits: int | None,
    background: Background | None,
    interpolation: Interpolation,
) -> tuple[Decoder, list[ResultWarning]]:
    """Whatever the user has left open is resolved from an even sample of `files`."""
    decoder = Decoder(3, 0, 0, None, upright, background=background, interpolation=interpolation)
    sizes, modes, brightest = set(), set(), []
    for file in files[:: -(-len(files) // _HEADERS_READ)]:
        with opened(file) as image:
            sizes.add(decoder.upright_size(image))
            if decoder.orientation(image):
                decoder = replace(decoder, found_turned=True)
            modes.add(Image.getmodebase(image.mode))
            if _is_deep(image):
                brightest += [] if bits else [int(np.asarray(image).max())]
            elif not background:
                decoder.opaque(image, file)  # A refusal comes now, and not in the middle of a run.
    bits, warnings = guess_bits(max(brightest)) if brightest else (bits or 16, [])
    width, height = max(sizes)
    alike = len(sizes) == 1
    is_small = alike and not size and max(width, height) <= _LARGEST_UNRESIZED
    if crop or not is_small:
        width = height = min(width, height) if is_small else size or _PHOTO_SIDE
        crop = crop or (1.0 if alike else _PHOTO_CROP)
    channels = channels or (1 if modes == {"L"} else 3)
    decoder = replace(decoder, channels=channels, height=height, width=width, crop=crop, bits=bits)
    return decoder, warnings


def eight_bit(image: Image.Image, source: object, bits: int = 16) -> Image.Image:
    """Converts an image to 8 bits. Pillow's own conversion clips deeper pixels at 255."""
    if _is_deep(image):
        return Image.fromarray(
            (in_unit_range(np.asarray(image), bits, source) * 255).round().astype(np.uint8)
        )
    if image.mode == "F":
        raise InputError(f"{source} has 32-bit pixels, whose range is unknown. Save it with 8 or 16 bits.")
    return image


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I")


def _check_resizable(image: Image.Image, path: Path, shorter: int) -> None:
    elongation = max(image.size) / min(image.size)
    if elongation > _MOST_ELONGATED or elongation * shorter**2 > _MOST_PIXELS_RESIZED:
        raise InputError(
            f"{path} is {image.width}x{image.height}, a shape that cannot sensibly be resized to a shorter "
            f"side of {shorter}. Crop or remove it."
        )


def _central_square(image: Image.Image, side: int, crop: float, interpolation: Interpolation) -> Image.Image:
    """Gives exactly what torchvision's Resize and CenterCrop give, without its slow import."""
    shorter = round(side / crop)
    width, height = (shorter * length // min(image.size) for length in image.size)
    left, top = round((width - side) / 2), round((height - side) / 2)
    resized = image.resize((width, height), Image.Resampling[interpolation.upper()])
    return resized.crop((left, top, left + side, top + side))
