"""What each kind of stage computes, and the key under which its result is stored."""

from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

from robustbench_nas.core.component import Component, UsedFile
from robustbench_nas.core.genotype import Genotype, GenotypeNetwork, NetworkSize
from robustbench_nas.core.norms import NormName
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import KEYED_IF_SET, Frozen, digest
from robustbench_nas.search.settings import SearchSettings
from robustbench_nas.search.size_cap import SizeCap
from robustbench_nas.training.settings import NOT_KEYED, TrainSettings


class DataRef(Frozen):
    dataset: Component
    split: Literal["train", "test"]
    limit: int | None = None
    fingerprint: str


class SearchedNetwork(Frozen):
    search: str
    size: NetworkSize


class _Stage(Frozen):
    format: Literal[1] = 1
    kind: str
    data: DataRef
    threads: int
    """It is in the key because it sets the order of sums, and so the last bits of every number."""

    @cached_property
    def key(self) -> str:
        return f"{self.kind}-{digest(_identity(self))}"

    @property
    def parents(self) -> tuple[str, ...]:
        return ()


class SearchSpec(_Stage):
    kind: Literal["search"] = "search"
    strategy: Component
    defense: Component
    ops: tuple[Component, ...]
    threat: ThreatModel
    settings: SearchSettings
    cap: SizeCap | None
    seed: int
    space: Annotated[Component | None, KEYED_IF_SET] = None
    """None stands for the paper's cells."""
    scorer: Annotated[Component | None, KEYED_IF_SET] = None
    """None stands for shared weights with the paper's reward."""


class TrialTraining(Frozen):
    defense: Component
    settings: TrainSettings
    check_steps: int


class TrialSpec(_Stage):
    """One network, judged on held-out training images."""

    kind: Literal["trial"] = "trial"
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


class TrainSpec(_Stage):
    kind: Literal["train"] = "train"
    network: SearchedNetwork | GenotypeNetwork | Component
    ops: tuple[Component, ...] = ()
    """The ops of a genotype file, so that a new version of one changes the key."""
    space: Annotated[Component | None, KEYED_IF_SET] = None
    """Likewise its space."""
    defense: Component
    threat: ThreatModel
    settings: TrainSettings
    seed: int
    start_from: Annotated[UsedFile | None, KEYED_IF_SET] = None
    extra_images: Annotated[UsedFile | None, KEYED_IF_SET] = None

    @property
    def parents(self) -> tuple[str, ...]:
        return (self.network.search,) if isinstance(self.network, SearchedNetwork) else ()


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
    see_through: Annotated[bool | None, KEYED_IF_SET] = None
    """Whether attacks get past a mask on the model's gradients. None means yes, on a network of ours.

    Those have no mask, so their stored outcomes stay valid. A user's model may have one.
    """
    stand_in: Annotated[str | None, KEYED_IF_SET] = None
    averaged_passes: Annotated[int | None, KEYED_IF_SET] = None
    batch_size: Annotated[int | None, KEYED_IF_SET] = None
    seed: int


class EvaluateSpec(_Attacking):
    kind: Literal["evaluate"] = "evaluate"
    attack: Component | None
    """None stands for clean accuracy and the checks of the model itself."""
    source: str | None = None
    """The model on which a black-box attack makes its examples."""
    attacker: Annotated[str | None, KEYED_IF_SET] = None
    """The training whose learned attacker makes them."""
    threat: ThreatModel
    target: Annotated[str | int | None, KEYED_IF_SET] = None
    counts_passes: Annotated[bool, KEYED_IF_SET] = False
    keeps_images: Annotated[bool, KEYED_IF_SET] = False

    @property
    def parents(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, (self.model, self.source, self.attacker, self.stand_in))))


class DistanceSpec(_Attacking):
    kind: Literal["distances"] = "distances"
    norm: NormName
    version: int = 1
    """That of the search, which is no plugin."""

    @property
    def parents(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, (self.model, self.stand_in))))


class CorruptionSpec(_Stage):
    kind: Literal["corruptions"] = "corruptions"
    model: str
    path: str
    fingerprint: str
    limit: int | None
    batch_size: int | None
    seed: int

    @property
    def parents(self) -> tuple[str, ...]:
        return (self.model,)


Spec = (
    SearchSpec
    | TrialSpec
    | ScoresSpec
    | TrainSpec
    | EpochSpec
    | LoadSpec
    | EvaluateSpec
    | DistanceSpec
    | CorruptionSpec
)
SPEC: TypeAdapter[Spec] = TypeAdapter(Annotated[Spec, Field(discriminator="kind")])


def _identity(value: Any) -> Any:
    """`value` as JSON, without what changes no result, such as the `path` at which a file lies."""
    if isinstance(value, BaseModel):
        return {
            name: _identity(getattr(value, name))
            for name, field in type(value).model_fields.items()
            if name != "path"
            and NOT_KEYED not in field.metadata
            and not (KEYED_IF_SET in field.metadata and getattr(value, name) == field.default)
        }
    return [_identity(item) for item in value] if isinstance(value, tuple) else value
