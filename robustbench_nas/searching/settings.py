"""Search settings. The values here are those of `defaults = "fixed"`, which are the paper's for MNIST."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from robustbench_nas.core.genotype import PAPER_OPS, DartsGenotype, Genotype, NetworkSize
from robustbench_nas.core.keys import NOT_KEYED
from robustbench_nas.core.values import Count, Whole
from robustbench_nas.training.settings import LoopSettings

CELL_SPACES = ("edges", "all-edges", "nodes")
SHARED_WEIGHTS = "shared-weights"
DEFAULT_SPACE, DEFAULT_STRATEGY = "residual", "surrogate"
"""With that space's scorer, they are what our audits and comparisons favour."""
PAPERS_STRATEGIES = ("abandit", "ucbnas", "ucbnas-pruning")
CELL_KEYS = (
    "ops",
    "channels",
    "cells",
    "reductions",
    "nodes",
    "stem_stride",
    "max_parameters",
)


def _listed(ops: Any) -> Any:
    return [ops] if isinstance(ops, str) else ops


class SearchSettings(LoopSettings):
    batch_size: Annotated[int, Field(ge=2)] = 512
    """The largest batch size. A trial's images are cut into equal batches of at most this many."""
    defense: str = "fgsm-rs"
    """The defense with which trials are trained. The network found is then trained with each of `defenses`,
    without a new search."""
    ops: tuple[str, ...] = Field(default=PAPER_OPS, min_length=1)
    """The ops that an edge may have in the paper's cells; `rbnas list ops` shows the names. The op `none`
    leaves an edge out."""
    more_ops: Annotated[tuple[str, ...], BeforeValidator(_listed), NOT_KEYED] = Field((), exclude=True)
    """Ops to add to a built-in space, such as one of your own. In `"residual"`, one may end each stage."""
    space: str = "edges"
    """The networks to choose among: `"residual"`, `"darts"`, the paper's cells (`"edges"`, `"all-edges"` or
    `"nodes"`), or a plugin. By default, the paper's three bandits search `"edges"`, as does any strategy
    with `defaults = "fixed"`. The others search `"residual"`."""
    scorer: str | None = None
    """How a trial's network is judged; `rbnas list scorers` shows the names. By default `"shared-weights"` in
    the paper's cells, and `"training"` in any other space."""
    channels: Count = 16
    """The number of channels in the first cell of a trial's network."""
    cells: Annotated[Count, Field(le=64)] = 6
    """How many cells a trial's network has."""
    reductions: tuple[Whole, ...] = (1, 3)
    """The cells that halve the resolution, counted from 0."""
    nodes: Annotated[Count, Field(le=16)] = 4
    """How many nodes each cell computes from its input."""
    stem_stride: Literal[1, 2] = 1
    """The stride of the first convolution in a trial's network: 1, or 2 to halve the resolution."""
    trials: Count | None = None
    """The largest number of trials to run. By default the strategy follows its own schedule. For rows that
    name no network, it is how many neighbours of the race's leader are tried; by default, none."""
    check_steps: Count = 10
    """The number of PGD steps with which a trial is attacked on held-out images."""
    max_parameters: Count | None = None
    """A cap on the final network's parameter count. A larger trial's reward is scaled by cap / size, and the
    best network that fits is taken."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.space.strip() in CELL_SPACES and any(cell >= self.cells for cell in self.reductions):
            raise ValueError(f"reductions {list(self.reductions)} must name cells from 0 to {self.cells - 1}")
        if any(len(set(ops)) < len(ops) for ops in (self.ops, self.more_ops)):
            raise ValueError("ops names an op twice")
        if self.max_parameters and self.space == "edges" and self.scorer_name.startswith(SHARED_WEIGHTS):
            raise ValueError('max_parameters needs space = "nodes", where a trial\'s size is the final size')
        return self

    @property
    def scorer_name(self) -> str:
        return self.scorer or (SHARED_WEIGHTS if self.space.strip() in CELL_SPACES else "training")

    def size(self, kind: type = Genotype) -> NetworkSize:
        """That of a trial's network, for a genotype of that kind."""
        cells = self.cells if kind is DartsGenotype else None
        return NetworkSize(channels=self.channels, cells=cells, stem_stride=self.stem_stride).for_kind(kind)

    def held_out_images(self, available: int) -> int:
        return self.held_out or max(2, min(5000, available // 5))
