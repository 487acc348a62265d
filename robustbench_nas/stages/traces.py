"""Finding the user's plugins in a spec, and giving the spec their traces."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from robustbench_nas.core.component import Component
from robustbench_nas.core.genotype import GenotypeNetwork
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.trace import Trace
from robustbench_nas.core.values import Frozen
from robustbench_nas.data.in_memory import Tensors
from robustbench_nas.models.building import resolve_model
from robustbench_nas.plugins.components import is_built_in, names_a_plugin
from robustbench_nas.plugins.registry import KINDS, Kind
from robustbench_nas.stages.specs import GivenModel, Stage

Traced = TypeVar("Traced", bound=Stage)
_KIND_OF_FIELD: dict[str, Kind] = {about.singular: kind for kind, about in KINDS.items()}
_KIND_OF_FIELD |= {"ops": "ops", "judge": "scorers", "network": "models", "plugin": "threats"}


class Use(NamedTuple):
    kind: Kind
    plugin: Component
    threat: ThreatModel | None = None
    given: GivenModel | None = None

    @property
    def name(self) -> str:
        options = ",".join(f"{key}={value}" for key, value in sorted(self.plugin.options.items()))
        return f"{self.plugin.name}:{options}".removesuffix(":")


def users_plugins(value: Any, field: str = "", threat: ThreatModel | None = None) -> Iterator[Use]:
    """Finds those of a spec that come from a file, an object or another package."""
    if isinstance(value, Component):
        kind = _KIND_OF_FIELD[field]
        if not is_built_in(kind, value.name) and value.name != f"<{Tensors.__name__}>":
            yield Use(kind, value, threat if KINDS[kind].returns or kind == "threats" else None)
    elif isinstance(value, GivenModel):
        if names_a_plugin("models", value.name):
            yield from (
                use._replace(given=value)
                for use in users_plugins(resolve_model(value.name, value.size), "network")
            )
    elif isinstance(value, tuple):
        for item in value:
            yield from users_plugins(item, field, threat)
    elif isinstance(value, Frozen) and field not in ("traces", "genotypes"):
        for name, item in () if isinstance(value, GenotypeNetwork) else value:
            yield from users_plugins(item, name, getattr(value, "threat", threat))


def with_traces(spec: Traced, traces: Iterable[Trace]) -> Traced:
    each = {trace.model_dump_json(): trace for trace in traces}
    traced: Any = spec.model_copy(update={"traces": tuple(each[text] for text in sorted(each))})
    vars(traced).pop("key", None)  # A copy keeps the cached key.
    return traced


def asked_for_by(asker: Stage, spec: Traced) -> Traced:
    """Gives a trial, or a winner's training, the traces that it shares with the stage that asks for it."""
    own = {use.name for use in users_plugins(spec)}
    return with_traces(spec, (trace for trace in asker.traces if trace.plugin in own))
