"""What a stage leaves behind: a record of its result, or of its failure."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from robustbench_nas.core.genotype import Genotype
from robustbench_nas.core.values import Frozen


class Caveat(Frozen):
    """A reason to doubt a number. Users know it as a warning."""

    code: str
    message: str


AttackFamily = Literal["clean", "one-step", "iterative", "gradient-free", "transfer", "suite", "other"]


class Outcome(Frozen):
    """Which images a model still classifies correctly under one attack, or under none."""

    kind: Literal["outcome"] = "outcome"
    attack: str
    family: AttackFamily
    images: int
    correct: str = Field(pattern="^[0-9a-f]+$")
    """A hexadecimal number whose bit i is set if image i is correct, both clean and attacked."""
    warnings: tuple[Caveat, ...] = ()

    @staticmethod
    def pack(correct: Sequence[bool]) -> str:
        return f"{int(''.join('1' if flag else '0' for flag in reversed(correct)), 2):x}"

    @property
    def mask(self) -> int:
        return int(self.correct, 16)

    @property
    def accuracy(self) -> float:
        return self.mask.bit_count() / self.images


class Trial(Frozen):
    choice: tuple[int, ...]
    reward: float


class SearchResult(Frozen):
    kind: Literal["search"] = "search"
    genotype: Genotype
    ops: tuple[str, ...] = ()
    """Option i of any decision is the op `ops[i % len(ops)]`."""
    trials: tuple[Trial, ...]
    distinct_networks: int
    warnings: tuple[Caveat, ...] = ()


class Epoch(Frozen):
    loss: float
    clean: float
    robust: float
    """Accuracy under PGD. Like `clean`, it is measured on held-out training images."""


class ModelResult(Frozen):
    """A trained model. One that came with its weights has no epochs."""

    kind: Literal["model"] = "model"
    parameters: int
    epochs: tuple[Epoch, ...] = ()
    kept_epoch: int | None = None
    """The epoch, counted from 1, whose weights were saved."""
    warnings: tuple[Caveat, ...] = ()


class Environment(Frozen):
    device: Literal["cpu", "cuda", "mps"]
    hardware: str
    threads: int
    versions: dict[str, str]


Result = Annotated[SearchResult | ModelResult | Outcome, Field(discriminator="kind")]


class Record(Frozen):
    format: Literal[1] = 1
    key: str
    result: Result
    seconds: float
    """Wall time, summed over interrupted attempts up to their last checkpoint."""
    pace: float | None = None
    """Seconds for one epoch of training, or to attack one image, without loading, checks and saving."""
    environment: Environment
    files: dict[str, int] = Field(default_factory=dict)
    """The size in bytes of each file beside the record that later stages read."""
    made_from: dict[str, str] = Field(default_factory=dict)
    """The digest that each parent's model or genotype had. Other hardware trains other weights."""


class Failure(Frozen):
    format: Literal[1] = 1
    cause: Literal["error", "diverged", "killed", "disk"]
    message: str
