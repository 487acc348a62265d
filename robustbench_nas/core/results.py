"""What each kind of stage finds: a genotype, a trained model, or the outcome of an attack."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from robustbench_nas.core.genotype import AnyGenotype
from robustbench_nas.core.values import Frozen


class ResultWarning(Frozen):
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
    warnings: tuple[ResultWarning, ...] = ()
    noise: float = 0.0
    """The standard deviation of the accuracy, if a random model judged the same images again."""
    success: float | None = None
    """The fraction of its images that a targeted attack took to their targets."""
    is_bracketed: bool = Field(False, exclude=True)
    """Whether a proof has shown that no attack could do much better than those on this model did."""

    @staticmethod
    def pack(correct: Sequence[bool]) -> str:
        return f"{int(''.join('1' if flag else '0' for flag in reversed(correct)), 2):x}"

    @property
    def mask(self) -> int:
        return int(self.correct, 16)

    @property
    def flags(self) -> list[bool]:
        return [bit == "1" for bit in reversed(f"{self.mask:0{self.images}b}")]

    @property
    def accuracy(self) -> float:
        return self.mask.bit_count() / self.images


class Trial(Frozen):
    choice: tuple[int, ...]
    reward: float


class Effect(Frozen):
    """What an option adds to the reward, compared with the average option of its decision."""

    decision: str
    option: str
    mean: float
    sd: float


class SearchResult(Frozen):
    kind: Literal["search"] = "search"
    genotype: AnyGenotype
    ops: tuple[str, ...] = ()
    """Option i of any decision is the op `ops[i % len(ops)]`."""
    trials: tuple[Trial, ...]
    distinct_networks: int
    effects: tuple[Effect, ...] = Field((), exclude_if=lambda effects: not effects)
    warnings: tuple[ResultWarning, ...] = ()


class Measures(Frozen):
    """How a network does on held-out training images: clean, and under PGD."""

    clean: float
    robust: float
    loss: float
    """The adversarial loss, which is the mean cross-entropy under PGD."""


class TrialResult(Frozen):
    """One network of a search or an audit. It has neither field if its training diverged."""

    kind: Literal["trial"] = "trial"
    measures: Measures | None = None
    score: float | None = None
    """That of a scorer that trains nothing."""
    warnings: tuple[ResultWarning, ...] = ()


class SharedScores(Frozen):
    """The reward that shared weights give each network of an audit."""

    kind: Literal["scores"] = "scores"
    rewards: tuple[float, ...]
    warnings: tuple[ResultWarning, ...] = ()


class Epoch(Frozen):
    loss: float
    clean: float | None
    robust: float | None
    """Accuracy under PGD. Like `clean`, it is measured on held-out training images, if there are any."""
    logged: dict[str, float] = Field({}, exclude_if=lambda curves: not curves)
    """The defense's own numbers."""


class Validation(Frozen):
    """How a candidate did on held-out training images. One whose training failed has no accuracies."""

    images: int
    clean: float | None = None
    robust: float | None = None
    failure: str | None = None


class Contest(Frozen):
    """How a row's settings were chosen."""

    candidates: dict[str, Validation]
    """By their settings, in words."""
    winner: str


class ModelResult(Frozen):
    """A trained model. One that came with its weights has no epochs."""

    kind: Literal["model"] = "model"
    parameters: int
    multiply_adds: int | None = Field(None, exclude_if=lambda count: count is None)
    """Those of its convolutions and matrix products for one image, if they could be counted."""
    epochs: tuple[Epoch, ...] = ()
    kept_epoch: int | None = None
    """The epoch, counted from 1, whose weights were saved."""
    best_epoch: int | None = None
    """The epoch that did best on held-out images, if the training stored its weights."""
    held_out_loss: float | None = None
    """The kept weights' adversarial loss."""
    processes: int = Field(1, exclude_if=lambda count: count == 1)
    batch_parts: int = Field(1, exclude_if=lambda count: count == 1)
    """Into how many parts a batch was cut at most, for the processes or for want of memory."""
    failure: str | None = Field(None, exclude_if=lambda reason: reason is None)
    """Why the kept weights are useless, if they are. A grid shows such a model, and a lone training fails."""
    validation: Validation | None = Field(None, exclude_if=lambda found: found is None)
    selection: Contest | None = Field(None, exclude_if=lambda found: found is None)
    warnings: tuple[ResultWarning, ...] = ()


Unit = Literal["percent", "count", "distance", "number"]
"""A fraction is stored as a fraction, and shown in percent."""


class Measured(Frozen):
    """What a measurement found, with all that a report needs to show it."""

    kind: Literal["measured"] = "measured"
    title: str
    scope: str
    """What the figures hold for, such as "linf eps 0.3, 500 test images"."""
    figures: dict[str, dict[str, float]]
    """By line and column. A measurement that gives one line for a model calls it ""."""
    unit: Unit = "number"
    tested: str = "Model"
    """What its lines are."""
    notes: tuple[str, ...] = ()
    warnings: tuple[ResultWarning, ...] = ()
    proved: str | None = Field(None, pattern="^[0-9a-f]+$", exclude_if=lambda mask: mask is None)
    """A hexadecimal number whose bit i is set if image i is proved robust."""


class ShardResult(Frozen):
    """What a shard of an evaluation found is in its file of per-image results."""

    kind: Literal["share"] = "share"
    warnings: tuple[ResultWarning, ...] = ()


Result = Annotated[
    ShardResult | SearchResult | TrialResult | SharedScores | ModelResult | Outcome | Measured,
    Field(discriminator="kind"),
]
