"""Search settings. The values here are those of `defaults = "fixed"`, which are the paper's for MNIST."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from robustbench_nas.core.genotype import PAPER_OPS, DartsGenotype, Genotype, NetworkSize
from robustbench_nas.core.values import Count, Share, Whole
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
    "robust_weight",
    "max_parameters",
)


class SearchSettings(LoopSettings):
    batch_size: Annotated[int, Field(ge=2)] = 512
    defense: str = "fgsm-rs"
    ops: tuple[str, ...] = Field(default=PAPER_OPS, min_length=1)
    space: str = "edges"
    scorer: str | None = None
    """None is "shared-weights" in the paper's cells, and "training" in any other space."""
    channels: Count = 16
    cells: Annotated[Count, Field(le=64)] = 6
    reductions: tuple[Whole, ...] = (1, 3)
    nodes: Annotated[Count, Field(le=16)] = 4
    stem_stride: Literal[1, 2] = 1
    trials: Count | None = None
    """None lets the strategy follow its own schedule."""
    robust_weight: Share = 0.0
    """The share of the reward that is accuracy under PGD; the rest is clean accuracy."""
    check_steps: Count = 10
    max_parameters: Count | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.space.strip() in CELL_SPACES and any(cell >= self.cells for cell in self.reductions):
            raise ValueError(f"reductions {list(self.reductions)} must name cells from 0 to {self.cells - 1}")
        if len(set(self.ops)) < len(self.ops):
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
