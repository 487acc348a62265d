"""Which rows of a batch a process works on."""

import math
from dataclasses import dataclass, field
from itertools import pairwise

from robustbench_nas.runtime.team import Team


@dataclass(frozen=True)
class Cut:
    """Each batch has `count` parts, which are dealt out to the team's processes."""

    count: int = 1
    team: Team = field(default_factory=Team)

    @property
    def is_whole(self) -> bool:
        return self.count == self.team.size == 1

    def parts(self, size: int) -> list[tuple[range, float]]:
        """This process's parts of a batch, each with its share of it.

        No part is a lone image. A process with none keeps step on one that counts for nothing.
        """
        count, team = max(1, min(self.count, size // 2)), self.team
        parts = [range(*ends) for ends in pairwise(size * number // count for number in range(count + 1))]
        first, last = (math.ceil(rank * count / team.size) for rank in (team.rank, team.rank + 1))
        return [(rows, len(rows) / size) for rows in parts[first:last]] or [(parts[0], 0.0)]

    def rows(self, size: int) -> range:
        """Those of all its parts."""
        parts = self.parts(size)
        return range(parts[0][0].start, parts[-1][0].stop)
