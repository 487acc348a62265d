"""The cells of the ABanditNAS paper. The keys of `[search]` describe them."""

import random
from collections.abc import Sequence
from itertools import groupby

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.genotype import Cell, Edge, Genotype
from robustbench_nas.searching.settings import SearchSettings
from robustbench_nas.searching.spaces.base import SearchSpace


class CellSpace(SearchSpace):
    kind = Genotype

    def __init__(self, settings: SearchSettings) -> None:
        self._settings = settings
        # For each decision: its cell, its node, and the edges that it chooses between.
        self._decisions: list[tuple[int, int, list[Edge]]] = []
        for cell in range(settings.cells):
            for node in range(1, settings.nodes + 1):
                by_source = [[Edge(op=op, source=source) for op in settings.ops] for source in range(node)]
                if settings.space == "nodes":
                    by_source = [[edge for edges in by_source for edge in edges]]
                self._decisions += [(cell, node, edges) for edges in by_source]
        self.choices = tuple(len(edges) for _, _, edges in self._decisions)
        self.names = [("op", [edge.op for edge in edges]) for _, _, edges in self._decisions]

    def genotype(self, choice: Sequence[int], seed: int) -> Genotype:
        return self.final(choice, [0.0] * len(choice), seed)

    def sampled(self, choice: Sequence[int]) -> Genotype:
        """The network that a trial with shared weights trains."""
        return self._genotype(choice, None)

    def final(self, choice: Sequence[int], scores: Sequence[float], seed: int) -> Genotype:
        """The network that a search ends on. `scores` says which of a node's edges to keep."""
        if self._settings.space != "edges":
            return self.sampled(choice)
        # All edges share each reward, so exact ties are common. They must not all go to node 0.
        draw = random.Random(seed)
        return self._genotype(choice, [(score, draw.random()) for score in scores])

    def _genotype(self, choice: Sequence[int], ranks: Sequence[tuple[float, float]] | None) -> Genotype:
        cells: list[list[tuple[Edge, ...]]] = [[] for _ in range(self._settings.cells)]
        for (cell, _), group in groupby(range(len(choice)), key=lambda i: self._decisions[i][:2]):
            incoming = list(group)
            kept = [max(incoming, key=ranks.__getitem__)] if ranks else incoming
            cells[cell].append(tuple(self._decisions[i][2][choice[i]] for i in kept))
        reductions = self._settings.reductions
        return Genotype(
            cells=tuple(Cell(reduction=i in reductions, nodes=tuple(nodes)) for i, nodes in enumerate(cells))
        )


def edges(info: DataInfo) -> CellSpace:
    """The paper's: an op for every edge, of which each node keeps one in the end."""
    return CellSpace(SearchSettings(space="edges"))


def all_edges(info: DataInfo) -> CellSpace:
    """An op for every edge, and all are kept."""
    return CellSpace(SearchSettings(space="all-edges"))


def nodes(info: DataInfo) -> CellSpace:
    """A source and an op for each node, so that the network searched is the one trained."""
    return CellSpace(SearchSettings(space="nodes"))
