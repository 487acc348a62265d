"""What an evaluation is asked for, whether it runs in memory or in a run folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.threat import ThreatModel


@dataclass(frozen=True, kw_only=True)
class Request:
    threats: Sequence[ThreatModel]
    attacks: Sequence[Any] = ()
    measurements: Sequence[Any] = ()
    """Both hold names or objects."""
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
        """Those that all rows share."""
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
