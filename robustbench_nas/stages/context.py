"""What a stage is computed with, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from robustbench_nas.core.results import Result
from robustbench_nas.store.run_folder import RunFolder
from robustbench_nas.store.stage_folder import StageFolder
from robustbench_nas.training.loop.checkpoints import Checkpoints


@dataclass(frozen=True)
class Context:
    run: RunFolder
    folder: StageFolder
    device: torch.device
    data_dir: Path | None
    checkpoints: Checkpoints
    progress: Callable[[float], None]


class Computed(NamedTuple):
    result: Result
    product: Path | None = None
    """The model or genotype that later stages read."""
    pace: float | None = None
    seconds: float | None = None
    """By default, this is the time that the stage itself took."""
