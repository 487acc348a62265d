"""95% intervals and a paired test for models that were judged on the same images.

Two things vary: which images were drawn, and which seeds. Each gets its own margin, and margins
add in quadrature. More seeds never count as more images.
"""

from collections.abc import Sequence
from functools import cache
from math import hypot, sqrt
from statistics import NormalDist, stdev

CONFIDENCE = 0.95
_Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)


def spread(values: Sequence[float]) -> float | None:
    """The sample standard deviation, which one value doesn't have."""
    return stdev(values) if len(values) > 1 else None


@cache
def t_critical(freedom: int) -> float:
    """Student's two-sided critical value."""
    from scipy.special import stdtrit  # Slow to import, and one seed needs none.

    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2))


def _add_masks(masks: Sequence[int]) -> list[int]:
    """Each image's count of set bits, in binary: bit i of item k is digit k of image i's count."""
    digits: list[int] = []
    for carry in masks:
        for place, digit in enumerate(digits):
            digits[place], carry = digit ^ carry, digit & carry
        if carry:
            digits.append(carry)
    return digits


class Sample:
    """Which of `images` images each seed's model gets right, one bit mask a seed."""

    def __init__(self, masks: Sequence[int], images: int) -> None:
        self.images = images
        self.seeds = len(masks)
        counts = [mask.bit_count() for mask in masks]
        self.mean = sum(counts) / (self.seeds * images)
        deviation = spread([count / images for count in counts])
        self._seed_margin = t_critical(self.seeds - 1) * deviation / sqrt(self.seeds) if deviation else 0.0
        self._digits = _add_masks(masks)

    def interval(self) -> tuple[float, float]:
        """Wilson's interval over the images, widened by Student's over the seeds."""
        pull = _Z**2 / self.images
        centre = (self.mean + pull / 2) / (1 + pull)
        half = sqrt(pull * self.mean * (1 - self.mean) + pull**2 / 4) / (1 + pull)
        below = hypot(self.mean - (centre - half), self._seed_margin)
        above = hypot(centre + half - self.mean, self._seed_margin)
        return max(0.0, self.mean - below), min(1.0, self.mean + above)

    def differs_from(self, other: "Sample") -> bool:
        """The paired test. With one seed each, it is McNemar's with continuity correction."""
        squared_differences = max(0.0, self._dot(self) - 2 * self._dot(other) + other._dot(other))
        image_margin = _Z * sqrt(squared_differences) / self.images
        gap = abs(self.mean - other.mean) - 1 / self.images
        return gap > hypot(image_margin, self._seed_margin, other._seed_margin)

    def _dot(self, other: "Sample") -> float:
        """The sum, over images, of the product of both samples' means over seeds."""
        products = sum(
            (mine & theirs).bit_count() << (i + j)
            for i, mine in enumerate(self._digits)
            for j, theirs in enumerate(other._digits)
        )
        return products / (self.seeds * other.seeds)
