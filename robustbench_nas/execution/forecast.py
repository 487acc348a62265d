"""Time left, from rough costs and the pace of the stages seen so far."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping


class Forecast:
    """Each kind of stage has a pace of its own, in seconds per unit of cost."""

    def __init__(
        self, costs: Mapping[str, float], workers: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._costs, self._workers, self._clock = dict(costs), workers, clock
        self._fractions: dict[str, float] = {}
        self._timed_from: dict[str, float | None] = {}
        self._cost_left: defaultdict[str, float] = defaultdict(float)
        self._cost_timed: defaultdict[str, float] = defaultdict(float)
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._kinds = {key: key.partition("-")[0] for key in costs}
        for key, cost in costs.items():
            self._cost_left[self._kinds[key]] += cost

    def add(self, key: str, needed_by: str) -> None:
        """Adds a stage that another has asked for. Its cost and its time are a part of that one's."""
        self._costs[key], self._kinds[key] = 0.0, self._kinds[needed_by]

    def start(self, key: str, *, resumed: bool) -> None:
        # The first progress of a resumed stage includes work that was done before.
        self._timed_from[key] = None if resumed else self._clock()

    def advance(self, key: str, fraction: float) -> None:
        gain = max(0.0, min(fraction, 1.0) - self.fraction(key))
        self._fractions[key] = self.fraction(key) + gain
        self._cost_left[self._kinds[key]] -= gain * self._costs[key]
        if key in self._timed_from and fraction > 0:
            since, now = self._timed_from[key], self._clock()
            if since is not None:
                self._seconds[self._kinds[key]] += now - since
                self._cost_timed[self._kinds[key]] += gain * self._costs[key]
            self._timed_from[key] = now

    def pause(self, key: str) -> None:
        self._timed_from.pop(key, None)

    def drop(self, key: str) -> None:
        """Expect no more work on the stage."""
        self.pause(key)
        self.advance(key, 1.0)

    def fraction(self, key: str) -> float:
        return self._fractions.get(key, 0.0)

    def seconds_left(self) -> float | None:
        """The time that the run still needs, or None until some work has been timed."""
        if not any(self._cost_timed.values()):
            return None
        work = sum(cost * self._pace(kind) for kind, cost in self._cost_left.items())
        # No number of workers shortens a stage that is under way.
        running = [
            (1 - self.fraction(key)) * self._costs[key] * self._pace(self._kinds[key])
            for key in self._timed_from
        ]
        return max(0.0, work / self._workers, *running)

    def _pace(self, kind: str) -> float:
        if timed := self._cost_timed.get(kind):
            return self._seconds[kind] / timed
        return sum(self._seconds.values()) / sum(self._cost_timed.values())
