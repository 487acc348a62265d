"""What a stage leaves behind: a record of its result, or of its failure."""

from typing import Literal

from pydantic import Field

from robustbench_nas.core.results import Result, ResultWarning
from robustbench_nas.core.values import Frozen


class Environment(Frozen):
    device: Literal["cpu", "cuda", "mps"]
    hardware: str
    threads: int
    versions: dict[str, str]


class SelfCheck(Frozen):
    """A GPU computed what the CPU does for one network. A check that fails leaves no record."""

    gaps: dict[str, float] = Field(default_factory=dict)
    """How far the logits and gradients were from the CPU's, as a fraction of their size. It is empty for a
    network that is random, rounds to 16 bits or cannot be copied, which is only compared call by call."""
    avoided: tuple[str, ...] = ()
    """The calls that were wrong in the channels-last layout, and so ran in the default one."""


class Record(Frozen):
    format: Literal[4] = 4
    key: str
    result: Result
    seconds: float
    """Wall time, summed over interrupted attempts up to their last checkpoint."""
    pace: float | None = None
    """Seconds for an epoch, to attack an image, or for a trial's training, without the rest of the stage."""
    environment: Environment
    files: dict[str, int] = Field(default_factory=dict)
    """The size in bytes of each file beside the record that later stages read."""
    made_from: dict[str, str] = Field(default_factory=dict)
    """The digest that each parent's model or genotype had. Other hardware trains other weights."""
    self_checks: tuple[SelfCheck, ...] = ()
    """There are none on the CPU."""

    def warning(self, code: str) -> ResultWarning | None:
        return next((warning for warning in self.result.warnings if warning.code == code), None)

    def with_warning(self, warning: ResultWarning) -> "Record":
        result = self.result.model_copy(update={"warnings": (*self.result.warnings, warning)})
        return self.model_copy(update={"result": result})


class Failure(Frozen):
    format: Literal[1] = 1
    cause: Literal["error", "diverged", "killed", "disk"]
    message: str
