"""What an evaluation is asked for, whether it runs in memory or in a run folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.threat import ThreatModel


class Checkpoint(NamedTuple):
    model: Any
    weights: str | None
    label: str


@dataclass(frozen=True)
class ModelsUnderTest:
    """The models to evaluate and their data, as names or objects."""

    checkpoints: Sequence[Checkpoint]
    dataset: Any
    limit: int | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    stand_in: Any = None


@dataclass(frozen=True, kw_only=True)
class Request:
    threats: Sequence[ThreatModel]
    attacks: Sequence[str] = ()
    measurements: Sequence[str] = ()
    targets: Any = None
    seed: int = 0
    see_through: bool = True
    averaged_passes: int | None = None
    batch_size: int | None = None
    keeps_images: bool = False
    """Whether the adversarial images are wanted. They must then be strong ones."""
    counts_passes: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.seed, Integral):
            raise InputError(f"The seed must be a whole number, not {self.seed!r}.")
        if not isinstance(self.see_through, bool):
            raise InputError("see_through is True or False. Give a module of your own as stand_in.")

    def grid_keys(self) -> dict[str, Any]:
        """Returns the keys that all rows of the evaluation's grid share."""
        return {
            "attacks": list(self.attacks),
            "measurements": list(self.measurements),
            "target": self.targets.tolist() if hasattr(self.targets, "tolist") else self.targets,
            "see_through": self.see_through,
            "averaged_passes": self.averaged_passes,
            "test_batch_size": self.batch_size,
            "keep_images": self.keeps_images,
            "compare_attacks": self.counts_passes,
        }
