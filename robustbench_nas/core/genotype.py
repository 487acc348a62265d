"""A genotype: the JSON value that describes one network of a search space."""

from typing import Annotated, Any, Literal, Self, cast, get_args

from pydantic import Discriminator, Field, JsonValue, Tag, model_validator

from robustbench_nas.core.component import StoredComponent
from robustbench_nas.core.values import Count, Frozen, Positive

PAPER_OPS = ("max3", "avg3", "skip", "dil3", "dil5", "sep3", "sep5", "gabor", "denoise")
EXTRAS = ("none", "gabor", "denoise")
"""What may end a stage in the space `residual`, beside the ops that a user adds."""
DartsOp = Literal[
    "none",
    "max_pool_3x3",
    "avg_pool_3x3",
    "skip_connect",
    "sep_conv_3x3",
    "sep_conv_5x5",
    "sep_conv_7x7",
    "dil_conv_3x3",
    "dil_conv_5x5",
    "conv_7x1_1x7",
]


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
    """The ABanditNAS paper's kind: which op sits on which edge of which cell."""

    format: Literal[1] = 1
    cells: tuple[Cell, ...] = Field(min_length=1)
    denoise_after: tuple[int, ...] = ()
    """The cells that a fixed denoising block follows."""

    @property
    def ops(self) -> list[str]:
        return sorted({edge.op for cell in self.cells for edges in cell.nodes for edge in edges})


class DartsGenotype(Frozen):
    """Two cells of two inputs each. Nodes 0 and 1 are those, and each later node sums two (op, source)."""

    format: Literal[1] = 1
    normal: tuple[tuple[str, int], ...]
    normal_concat: tuple[int, ...]
    reduce: tuple[tuple[str, int], ...]
    reduce_concat: tuple[int, ...]

    @model_validator(mode="after")
    def _is_wired(self) -> Self:
        for name in ("normal", "reduce"):
            edges, joined = getattr(self, name), getattr(self, f"{name}_concat")
            if len(edges) % 2 or not 2 <= len(edges) <= 32:
                raise ValueError(f"{name} needs two edges for each of 1 to 16 nodes, not {len(edges)} edges")
            for position, (_, source) in enumerate(edges):
                if not 0 <= source < (node := 2 + position // 2):
                    raise ValueError(f"in {name}, node {node} can read only nodes 0 to {node - 1}")
            if not joined or len(set(joined)) < len(joined) or not set(joined) <= set(range(2, node + 1)):
                raise ValueError(f"{name}_concat must list nodes from 2 to {node}, each at most once")
        return self

    @property
    def ops(self) -> list[str]:
        """Those that are not DARTS's own."""
        return sorted({op for op, _ in (*self.normal, *self.reduce)} - set(get_args(DartsOp)))

    def __str__(self) -> str:
        """The text that DARTS's code reads."""
        parts = (f"{name}={list(value)}" for name, value in self if name != "format")
        return f"Genotype({', '.join(parts)})"


class SpaceGenotype(Frozen):
    """A network of any other space, which builds it from `values`."""

    format: Literal[1] = 1
    space: StoredComponent
    values: dict[str, JsonValue]

    @property
    def ops(self) -> list[str]:
        """The op plugins in a network of the space `residual`."""
        stages = self.values.get("stages") if self.space.name == "residual" else None
        parts = [stage for stage in stages if isinstance(stage, dict)] if isinstance(stages, list) else []
        return sorted(
            {cast(str, op) for stage in parts if isinstance(op := stage.get("extra"), str)} - {*EXTRAS}
        )


def _kind(genotype: Any) -> str:
    keys = genotype if isinstance(genotype, dict) else getattr(type(genotype), "model_fields", ())
    return "darts" if "normal" in keys else "space" if "space" in keys else "cells"


AnyGenotype = Annotated[
    Annotated[Genotype, Tag("cells")]
    | Annotated[DartsGenotype, Tag("darts")]
    | Annotated[SpaceGenotype, Tag("space")],
    Discriminator(_kind),
]


class NetworkSize(Frozen):
    """How large a network to build from a genotype of cells."""

    channels: Count = 16
    """The first cell's width. A DARTS genotype has 36."""
    cells: Count | None = None
    """By default the genotype's own, or 20 for DARTS. Cells that don't reduce are repeated or dropped."""
    stem_stride: Literal[1, 2] = 1
    """2 halves the resolution at once, for about a quarter of the work."""
    max_multiply_adds: Positive | None = Field(None, exclude_if=lambda cap: not cap)
    """If set, the network gets as many channels as fit within so many multiply-adds."""

    def for_kind(self, kind: type) -> "NetworkSize":
        """With the defaults of that kind of genotype, for what was left out."""
        if kind is DartsGenotype:
            return NetworkSize(**{"channels": 36, "cells": 20} | self.model_dump(exclude_unset=True))
        return NetworkSize() if kind is SpaceGenotype else self


class GenotypeNetwork(Frozen):
    genotype: AnyGenotype
    size: NetworkSize

    @property
    def ops(self) -> list[str]:
        """The op plugins that it needs."""
        return self.genotype.ops
