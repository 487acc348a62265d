"""The space of DARTS: a normal and a reducing cell, whose nodes each sum two ops on two earlier nodes."""

from collections.abc import Sequence
from itertools import combinations
from typing import Annotated

from pydantic import Field

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.genotype import DartsGenotype, DartsOp
from robustbench_nas.core.values import Count
from robustbench_nas.searching.spaces.base import SearchSpace

_OPS: tuple[DartsOp, ...] = (
    "max_pool_3x3",
    "avg_pool_3x3",
    "skip_connect",
    "sep_conv_3x3",
    "sep_conv_5x5",
    "dil_conv_3x3",
    "dil_conv_5x5",
)


class DartsSpace(SearchSpace):
    """Each node has three decisions: its pair of sources, and the op on each."""

    kind = DartsGenotype

    def __init__(self, info: DataInfo, *, nodes: Annotated[Count, Field(le=16)] = 4) -> None:
        self._nodes = tuple(range(2, 2 + nodes))
        self._pairs = [list(combinations(range(node), 2)) for node in self._nodes]
        self.add_ops(())

    def add_ops(self, names: Sequence[str]) -> None:
        self._ops = ops = tuple(dict.fromkeys((*_OPS, *names)))
        self.choices = 2 * tuple(n for pairs in self._pairs for n in (len(pairs), len(ops), len(ops)))
        self.names = [
            named
            for cell in ("normal cell", "reducing cell")
            for node, pairs in zip(self._nodes, self._pairs, strict=True)
            for named in (
                (f"{cell}, sources of node {node}", [f"{a} and {b}" for a, b in pairs]),
                *[(f"{cell}, op", ops)] * 2,
            )
        ]

    def genotype(self, choice: Sequence[int], seed: int) -> DartsGenotype:
        options = iter(choice)
        normal, reduce = (
            tuple(
                (self._ops[next(options)], source) for pairs in self._pairs for source in pairs[next(options)]
            )
            for _ in range(2)
        )
        return DartsGenotype(
            normal=normal, normal_concat=self._nodes, reduce=reduce, reduce_concat=self._nodes
        )
