"""95% intervals and a paired test for models that were judged on the same images.

Two things vary: which images were drawn, and which seeds. Each gets its own margin, and margins
add in quadrature. More seeds never count as more images.
"""

from collections.abc import Sequence
from copy import copy
from functools import cache
from itertools import product
from math import hypot, sqrt
from statistics import NormalDist, fmean, stdev
from typing import Any

import numpy as np

CONFIDENCE = 0.95
_ROWS_A_BLOCK = 256
_Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)


def spread(values: Sequence[float]) -> float | None:
    """The sample standard deviation, which one value doesn't have."""
    return stdev(values) if len(values) > 1 else None


@cache
def t_critical(freedom: int) -> float:
    """Student's two-sided critical value."""
    from scipy.special import stdtrit  # Slow to import, and one seed needs none.

    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2))


def independent(values: Sequence[float], searches: Sequence[str | None]) -> list[float]:
    """Trainings of one search's find count as one draw, their mean, when several searches are compared."""
    by_search: dict[str | None, list[float]] = {}
    for search, value in zip(searches, values, strict=False):
        by_search.setdefault(search, []).append(value)
    return list(map(fmean, by_search.values()) if len(by_search) > 1 else values)


def paired_interval(gaps: Sequence[float], *searches: Sequence[str | None]) -> tuple[float, float]:
    """Student's interval for the mean of two or more gaps. The side with fewer searches sets the draws."""
    draws = min((independent(gaps, side) for side in searches), key=len)
    margin = t_critical(len(draws) - 1) * stdev(draws) / sqrt(len(draws))
    return fmean(draws) - margin, fmean(draws) + margin


class Sample:
    """Which of `images` images each seed's model gets right, one bit mask a seed.

    `noise` is the standard deviation that a random model's own draws give to one seed's accuracy.
    `searches` says which search each seed's network came from, if any.
    """

    def __init__(
        self, masks: Sequence[int], images: int, noise: float = 0.0, searches: Sequence[str | None] = ()
    ) -> None:
        self.images = images
        self.seeds = len(masks)
        counts = [mask.bit_count() for mask in masks]
        self.mean = sum(counts) / (self.seeds * images)
        draws = independent([count / images for count in counts], searches)
        deviation = spread(draws)
        between_seeds = t_critical(len(draws) - 1) * deviation if deviation else 0.0
        # The spread between seeds has the noise in it already.
        self.seed_margin = max(between_seeds / sqrt(len(draws)), _Z * noise / sqrt(self.seeds))
        self.counts = np.zeros(images, np.min_scalar_type(self.seeds))
        """For each image, how many seeds get it right."""
        for mask in masks:
            packed = np.frombuffer(mask.to_bytes(-(-images // 8), "little"), np.uint8)
            self.counts += np.unpackbits(packed, count=images, bitorder="little")

    @staticmethod
    def mean_of(samples: Sequence["Sample"]) -> "Sample":
        """The mean of several rows. They may share a search's luck, so their seeds' margins do not shrink."""
        joined = copy(samples[0])
        joined.seeds, joined.mean = len(samples), fmean(sample.mean for sample in samples)
        joined.counts = np.sum([sample.counts / sample.seeds for sample in samples], axis=0)
        joined.seed_margin = fmean(sample.seed_margin for sample in samples)
        return joined

    def interval(self) -> tuple[float, float]:
        """Wilson's interval over the images, widened by Student's over the seeds."""
        pull = _Z**2 / self.images
        centre = (self.mean + pull / 2) / (1 + pull)
        half = sqrt(pull * self.mean * (1 - self.mean) + pull**2 / 4) / (1 + pull)
        below = hypot(self.mean - (centre - half), self.seed_margin)
        above = hypot(centre + half - self.mean, self.seed_margin)
        return max(0.0, self.mean - below), min(1.0, self.mean + above)

    def differs_from(self, other: "Sample") -> bool:
        """The paired test. With one seed each, it is McNemar's with continuity correction."""
        squared_differences = np.square(self.counts / self.seeds - other.counts / other.seeds).sum()
        gap, seed_margin = abs(self.mean - other.mean), hypot(self.seed_margin, other.seed_margin)
        return bool(_is_clear(gap, squared_differences, seed_margin, self.images))


def effect_intervals(samples: Sequence[Sample]) -> list[tuple[float, float]]:
    """For how far each sample is above the mean of all, paired by image."""
    weights = np.eye(len(samples)) - 1 / len(samples)
    gaps = weights @ np.stack([sample.counts / sample.seeds for sample in samples])
    over_seeds = np.linalg.norm(weights * [sample.seed_margin for sample in samples], axis=1)
    margins = np.hypot(_Z * gaps.std(1) / sqrt(samples[0].images), over_seeds)
    return list(zip((gaps.mean(1) - margins).tolist(), (gaps.mean(1) + margins).tolist(), strict=True))


def _is_clear(lead: Any, squared_differences: Any, seed_margin: Any, images: int) -> Any:
    """Whether a lead in accuracy is more than chance explains. Takes numbers or arrays."""
    return lead - 1 / images > (_Z**2 * squared_differences / images**2 + seed_margin**2) ** 0.5


def rank_ranges(samples: Sequence[Sample]) -> list[tuple[int, int]]:
    """Each sample's best and worst rank: below all that clearly beat it, and above all that it clearly beats.

    Every pair is tested, a block of pairs in one matrix product. Samples in order of their means go fastest.
    """
    if not samples:
        return []
    images = samples[0].images
    means, margins, seeds = np.array(
        [(sample.mean, sample.seed_margin, sample.seeds) for sample in samples]
    ).T
    counts = np.stack([sample.counts for sample in samples])
    squares = np.einsum("ij,ij->i", counts, counts, dtype=np.int64) / seeds**2
    # Sums of whole numbers are exact in float32 up to 2**24.
    exact: type[np.floating] = np.float32 if seeds.max() ** 2 * images <= 2**24 else np.float64
    best, worst = np.ones(len(samples), int), np.full(len(samples), len(samples))
    blocks = [slice(start, start + _ROWS_A_BLOCK) for start in range(0, len(samples), _ROWS_A_BLOCK)]
    for a, b in product(blocks, repeat=2):
        lead, seed_margin = means[a, None] - means[b], np.hypot(margins[a, None], margins[b])
        # The test lies between those of samples that differ on every image and on none.
        beats = _is_clear(lead, images, seed_margin, images)
        if (beats != _is_clear(lead, 0, seed_margin, images)).any():
            dots = counts[a].astype(exact) @ counts[b].astype(exact).T / (seeds[a, None] * seeds[b])
            differences = (squares[a, None] - 2 * dots + squares[b]).clip(min=0)
            beats = _is_clear(lead, differences, seed_margin, images)
        worst[a] -= beats.sum(1)
        best[b] += beats.sum(0)
    return list(zip(best.tolist(), worst.tolist(), strict=True))
