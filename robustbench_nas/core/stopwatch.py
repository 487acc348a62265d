"""Timing the core of a stage, apart from its loading, checking and saving."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median


class Stopwatch:
    def __init__(self) -> None:
        self._paces: list[float] = []

    @contextmanager
    def lap(self, units: int = 1) -> Iterator[None]:
        """The work must have waited for its device by the time that it ends."""
        started = time.perf_counter()
        yield
        self._paces.append((time.perf_counter() - started) / units)

    @property
    def pace(self) -> float | None:
        """Seconds for one unit. It is a median, since the first lap also chooses kernels."""
        return median(self._paces) if self._paces else None
