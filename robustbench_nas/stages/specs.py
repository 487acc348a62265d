"""What every kind of stage has: a spec, the key under which its result is stored, a run and a cost."""

import inspect
import pkgutil
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, reduce
from importlib import import_module
from operator import or_
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, cast

from pydantic import BeforeValidator, Field, TypeAdapter
from torch import nn

from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.genotype import NetworkSize
from robustbench_nas.core.keys import identity
from robustbench_nas.core.trace import Trace
from robustbench_nas.core.values import Frozen, digest
from robustbench_nas.stages import kinds
from robustbench_nas.stages.context import Computed, Context
from robustbench_nas.stages.work import Passes, Workload
from robustbench_nas.store.run_folder import RunFolder
from robustbench_nas.store.versions import todays_spec

Found = TypeVar("Found")


class DataRef(Frozen):
    dataset: Component
    split: Literal["train", "test"]
    limit: int | None = None
    fingerprint: str
    without_test_images: bool = False


class SearchedNetwork(Frozen):
    search: str
    size: NetworkSize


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


class GivenModel(Frozen):
    """The arguments of `open_model`."""

    name: str
    weights: str | None
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None
    size: NetworkSize = NetworkSize()


@dataclass
class Planned:
    """What a stage's cost is counted with."""

    specs: Mapping[str, "Stage"]
    """The stages that it rests on, by their keys."""
    data_dir: Path | None
    _workloads: dict[str, Workload] = field(default_factory=dict)

    def origin(self, key: str) -> "ModelStage":
        return cast(ModelStage, self.specs[key]).origin(self.specs)

    def workload(self, key: str) -> Workload:
        """Returns the network of the model stage `key`."""
        if key not in self._workloads:
            self._workloads[key] = self.origin(key).workload(self)
        return self._workloads[key]


class Stage(Frozen):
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

    @abstractmethod
    def run(self, context: Context) -> Computed: ...

    def cost(self, planned: Planned) -> list[Passes]:
        return []

    def trust(self) -> None:
        """Lets genotypes and model files name the user's plugins in this stage."""

    def refuse_to_start(self) -> None:
        """Raises InputError for what planning lets pass so that the stage can still be estimated."""

    def shards(self, data_dir: Path | None) -> Sequence["Stage"]:
        """Returns stages that other workers may run first, and whose results this one then joins."""
        return ()


class ModelStage(Stage):
    """A stage that ends with a model."""

    @abstractmethod
    def model(self, run: RunFolder, data_dir: Path | None) -> nn.Module: ...

    def origin(self, specs: Mapping[str, Stage]) -> "ModelStage":
        """Returns the stage that names the network. Only that one is asked for what follows."""
        return self

    def workload(self, planned: Planned) -> Workload:
        raise NotImplementedError

    @property
    def is_users(self) -> bool:
        """Whether the network or its wrapper may be the user's, and so mask its gradients."""
        return True

    @property
    def weights_file(self) -> Path | None:
        """The file that a given model's weights come from."""
        return None

    def keeps(self, epoch: str) -> bool:
        """Says whether the model is sure to be that epoch of its training."""
        return False


def parse_spec(content: str | bytes) -> Stage:
    return _any_kind().validate_json(content)


def read_spec(run: RunFolder, key: str) -> Stage:
    """Reads a stage's spec. From here on, its plugins and those of its parents are trusted."""
    spec = parse_spec(run.stage(key).spec_file.read_bytes())
    trust_with_parents(run, spec)
    return spec


def trust_with_parents(run: RunFolder, spec: Stage) -> None:
    for parent in spec.parents:
        parse_spec(run.stage(parent).spec_file.read_bytes()).trust()
    spec.trust()


def result_of(run: RunFolder, key: str, kind: type[Found]) -> Found:
    record = run.stage(key).record()
    if record is None or not isinstance(record.result, kind):
        raise InputError(f"The result of {key} is gone. Run the command again.")
    return record.result


@cache
def _any_kind() -> TypeAdapter[Stage]:
    for module in pkgutil.iter_modules(kinds.__path__):
        import_module(f"{kinds.__name__}.{module.name}")
    found: list[Any] = [Stage]
    for base in found:  # The list grows while the loop runs.
        found += base.__subclasses__()
    union = reduce(or_, (kind for kind in found if not inspect.isabstract(kind)))
    spec: Any = Annotated[union, Field(discriminator="kind"), BeforeValidator(todays_spec)]
    return TypeAdapter(spec)
