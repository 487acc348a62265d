"""What each kind of stage computes, and the key under which its result is stored."""

from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, TypeAdapter

from robustbench_nas.core.component import Component, UsedFile
from robustbench_nas.core.genotype import Genotype, GenotypeNetwork, NetworkSize
from robustbench_nas.core.keys import identity
from robustbench_nas.core.manifest import Target
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.trace import Trace
from robustbench_nas.core.values import Frozen, digest
from robustbench_nas.searching.settings import SearchSettings
from robustbench_nas.searching.size_cap import SizeCap
from robustbench_nas.store.run_folder import RunFolder
from robustbench_nas.store.versions import todays_spec
from robustbench_nas.training.settings import TrainSettings


class DataRef(Frozen):
    dataset: Component
    split: Literal["train", "test"]
    limit: int | None = None
    fingerprint: str
    without_test_images: bool = False


class SearchedNetwork(Frozen):
    search: str
    size: NetworkSize


class _Stage(Frozen):
    format: Literal[1] = 1
    kind: str
    version: int = 1
    """A kind of stage raises it when its own code, and no plugin's, comes to give other numbers."""
    data: DataRef
    threads: int
    """It is in the key because it sets the order of sums, and so the last bits of every number."""
    traces: tuple[Trace, ...] = Field((), exclude_if=lambda traces: not traces, repr=False)
    """What the user's plugins in it did when they were replayed."""

    @cached_property
    def key(self) -> str:
        return f"{self.kind}-{digest(identity(self))}"

    @property
    def parents(self) -> tuple[str, ...]:
        return ()

    def in_folder(self, run: RunFolder) -> Self:
        """This stage as `run` has it."""
        return run.as_stored(self)


class SearchSpec(_Stage):
    kind: Literal["search"] = "search"
    version: int = 2
    strategy: Component
    defense: Component
    ops: tuple[Component, ...]
    threat: ThreatModel
    settings: SearchSettings
    cap: SizeCap | None
    seed: int
    space: Component | None = None
    """None stands for the paper's cells."""
    scorer: Component | None = None
    """None stands for shared weights with the paper's reward."""


class TrialTraining(Frozen):
    defense: Component
    settings: TrainSettings
    check_steps: int
    scorer: Component | None = None
    """One that scores the trained network itself."""


class TrialSpec(_Stage):
    """One network, judged on held-out training images."""

    kind: Literal["trial"] = "trial"
    version: int = 2
    network: GenotypeNetwork
    ops: tuple[Component, ...]
    space: Component | None
    judge: TrialTraining | Component
    """A training from scratch, or a scorer that needs none."""
    threat: ThreatModel
    held_out: int
    split_seed: int
    seed: int


class ScoresSpec(_Stage):
    """The rewards that the shared weights of a search like `search` would give to these networks."""

    kind: Literal["scores"] = "scores"
    search: SearchSpec
    genotypes: tuple[Genotype, ...]


class FineTuning(Frozen):
    """What a training does to take a network as it is. A plain, new one needs none of it."""

    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    """They replace the normalisation of the dataset, the network or its file."""
    new_head: bool = False
    keeps_scales: bool = False
    """Whether Muon leaves each kernel the length that it has."""
    sees_through: bool = False
    """Whether planning found a mask on its logits or gradients, which the training gets past."""


class TrainSpec(_Stage):
    kind: Literal["train"] = "train"
    version: int = 2
    network: SearchedNetwork | GenotypeNetwork | Component
    ops: tuple[Component, ...] = ()
    """The ops of a genotype file, so that a new version of one changes the key."""
    space: Component | None = None
    """Likewise its space."""
    defense: Component
    threat: ThreatModel
    settings: TrainSettings
    seed: int
    start_from: UsedFile | None = None
    extra_images: UsedFile | None = None
    fine_tuning: FineTuning | None = None
    keeps_defense: bool = False
    """Whether a training that goes back must leave its attack as it is, as in a grid."""

    @property
    def parents(self) -> tuple[str, ...]:
        return (self.network.search,) if isinstance(self.network, SearchedNetwork) else ()


class CandidateSpec(_Stage):
    """A training, and an attack on its held-out images. If the training fails, that is its result."""

    kind: Literal["candidate"] = "candidate"
    training: TrainSpec
    attack: Component

    @property
    def parents(self) -> tuple[str, ...]:
        return self.training.parents


class ChosenSpec(_Stage):
    """One seed's model, with the settings of the best candidate. It names no test image."""

    kind: Literal["chosen"] = "chosen"
    labels: tuple[str, ...]
    candidates: tuple[str, ...]
    trainings: tuple[TrainSpec, ...]
    """For each candidate, the training that gives this seed's model if it wins."""

    @property
    def parents(self) -> tuple[str, ...]:
        return (*self.candidates, *self.trainings[0].parents)


class EpochSpec(_Stage):
    """The best or the last epoch of a training, as a model of its own. Nothing is trained again."""

    kind: Literal["epoch"] = "epoch"
    training: str
    epoch: Literal["best", "last"]

    @property
    def parents(self) -> tuple[str, ...]:
        return (self.training,)


class GivenModel(Frozen):
    """The arguments of `open_model`."""

    name: str
    weights: str | None
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None
    size: NetworkSize = NetworkSize()


class LoadSpec(_Stage):
    """A model that comes with its weights."""

    kind: Literal["load"] = "load"
    path: GivenModel
    fingerprint: str


class _Attacking(_Stage):
    model: str
    see_through: bool | None = None
    """Whether attacks get past a mask on the model's gradients. None means yes, on a network of ours.

    Those have no mask, so their stored outcomes stay valid. A user's model may have one.
    """
    stand_in: str | None = None
    averaged_passes: int | None = None
    batch_size: int | None = None
    seed: int


class EvaluateSpec(_Attacking):
    kind: Literal["evaluate"] = "evaluate"
    attack: Component | None
    """None stands for clean accuracy and the checks of the model itself."""
    source: str | None = None
    """The model on which a black-box attack makes its examples."""
    attacker: str | None = None
    """The training whose learned attacker makes them."""
    threat: ThreatModel
    target: Target | None = None
    counts_passes: bool = False
    keeps_images: bool = False

    @property
    def parents(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, (self.model, self.source, self.attacker, self.stand_in))))


class ShardSpec(_Stage):
    """Some pools of a large evaluation, which another worker attacks meanwhile."""

    kind: Literal["share"] = "share"
    evaluation: EvaluateSpec
    start: int
    stop: int

    @property
    def parents(self) -> tuple[str, ...]:
        return self.evaluation.parents


class MeasureSpec(_Attacking):
    kind: Literal["measure"] = "measure"
    measurement: Component
    threat: ThreatModel
    fingerprint: str
    """That of the files which it reads."""

    @property
    def parents(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, (self.model, self.stand_in))))


Spec = (
    SearchSpec
    | TrialSpec
    | ScoresSpec
    | TrainSpec
    | CandidateSpec
    | ChosenSpec
    | EpochSpec
    | LoadSpec
    | EvaluateSpec
    | ShardSpec
    | MeasureSpec
)
SPEC: TypeAdapter[Spec] = TypeAdapter(
    Annotated[Spec, Field(discriminator="kind"), BeforeValidator(todays_spec)]
)
