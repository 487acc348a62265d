"""The stages still to do, and which of them to start next."""

import heapq
from collections.abc import Mapping, Sequence

from robustbench_nas.core.manifest import PlannedStage


class ReadyQueue:
    """Of the stages whose parents are done, the one that heads the costliest chain comes first."""

    def __init__(self, stages: Sequence[PlannedStage], costs: Mapping[str, float]) -> None:
        """Parents come before their children in `stages`. A parent that is not among them is done."""
        self._children: dict[str, list[str]] = {stage.key: [] for stage in stages}
        self._awaited: dict[str, int] = {}
        for stage in stages:
            parents = {parent for parent in stage.parents if parent in self._children}
            self._awaited[stage.key] = len(parents)
            for parent in parents:
                self._children[parent].append(stage.key)
        chains: dict[str, float] = {}
        for key in reversed(self._children):
            chains[key] = costs[key] + max((chains[child] for child in self._children[key]), default=0.0)
        self._ranks = {key: (-chains[key], position, key) for position, key in enumerate(self._children)}
        self._ready = sorted(self._ranks[key] for key, awaited in self._awaited.items() if not awaited)

    def __len__(self) -> int:
        """How many stages have neither finished, failed nor been skipped."""
        return len(self._awaited)

    @property
    def ready(self) -> int:
        return len(self._ready)

    def take(self) -> str:
        return heapq.heappop(self._ready)[-1]

    def put_back(self, key: str) -> None:
        heapq.heappush(self._ready, self._ranks[key])

    def wait_for(self, key: str, needed: Sequence[str]) -> list[str]:
        """Give the stage, which was taken, new parents. Return those of them that were not yet queued."""
        new = [parent for parent in needed if parent not in self._awaited]
        for parent in new:
            self._children[parent], self._awaited[parent] = [], 0
            self._ranks[parent] = (self._ranks[key][0], len(self._ranks), parent)
            self.put_back(parent)
        for parent in needed:
            self._children[parent].append(key)
        self._awaited[key] = len(needed)
        if not needed:
            self.put_back(key)
        return new

    def finish(self, key: str) -> None:
        del self._awaited[key]
        for child in self._children[key]:
            if child in self._awaited:
                self._awaited[child] -= 1
                if not self._awaited[child]:
                    self.put_back(child)

    def fail(self, key: str) -> list[str]:
        """Drop the stage, and return the dependants that are dropped with it."""
        del self._awaited[key]
        dropped = [key]
        for parent in dropped:
            dropped += [child for child in self._children[parent] if self._awaited.pop(child, None)]
        return dropped[1:]
