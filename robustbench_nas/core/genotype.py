"""A genotype: the JSON value that says which op sits on which edge of which cell."""

from typing import Literal, Self

from pydantic import Field, model_validator

from robustbench_nas.core.values import Count, Frozen

PAPER_OPS = ("max3", "avg3", "skip", "dil3", "dil5", "sep3", "sep5", "gabor", "denoise")


class Edge(Frozen):
    op: str
    source: int = Field(ge=0)


class Cell(Frozen):
    """`nodes[i]` holds the edges that node i + 1 sums. Node 0 is the cell's input."""

    reduction: bool
    nodes: tuple[tuple[Edge, ...], ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _reads_only_earlier_nodes(self) -> Self:
        for node, edges in enumerate(self.nodes, start=1):
            if not edges or any(edge.source >= node for edge in edges):
                raise ValueError(f"node {node} needs at least one edge, and only from nodes 0 to {node - 1}")
        return self


class Genotype(Frozen):
    format: Literal[1] = 1
    cells: tuple[Cell, ...] = Field(min_length=1)
    denoise_after: tuple[int, ...] = ()
    """The cells that a fixed denoising block follows."""

    @property
    def ops(self) -> list[str]:
        return sorted({edge.op for cell in self.cells for edges in cell.nodes for edge in edges})


class NetworkSize(Frozen):
    """How large a network to build from a genotype."""

    channels: Count = 16
    cells: Count | None = None
    """None keeps the genotype's own depth."""
    stem_stride: Literal[1, 2] = 1


class GenotypeNetwork(Frozen):
    genotype: Genotype
    size: NetworkSize
