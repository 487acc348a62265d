"""Cutting a batch into micro-batches, and dealing those out to the processes."""

import math
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from robustbench_nas.runtime.process_group import ProcessGroup


class Shard(NamedTuple):
    """The rows of a batch of `size` images that one process works on."""

    size: int
    parts: tuple[range, ...]
    """The rows of each micro-batch."""
    counts: bool = True
    """False for a process that got no rows, and repeats another's only to keep step."""

    @property
    def rows(self) -> slice:
        return slice(self.parts[0].start, self.parts[-1].stop)

    @property
    def fractions(self) -> list[float]:
        """The weight of each micro-batch in the batch's mean."""
        return [self.counts * len(rows) / self.size for rows in self.parts]


def shard_of(size: int, parts: int, group: ProcessGroup, ids: Tensor | None = None) -> Shard:
    """No part is a lone image, which batch norm cannot take. Neighbours with equal `ids` stay together."""
    count, edges = max(1, min(parts, size // 2)), [0]
    for edge in (size * number // count for number in range(1, count)):
        while ids is not None and edge < size and ids[edge] == ids[edge - 1]:
            edge += 1
        if edges[-1] + 2 <= edge <= size - 2:
            edges.append(edge)
    every = [range(*ends) for ends in pairwise([*edges, size])]
    first, last = (math.ceil(rank * len(every) / group.size) for rank in (group.rank, group.rank + 1))
    return Shard(size, tuple(every[first:last] or every[:1]), counts=first < last)
