"""Saying why a stage that a folder has finished before runs again."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.values import Frozen
from robustbench_nas.planning.stage_graph import Plan
from robustbench_nas.plugins.objects import is_object, is_repeatable, label
from robustbench_nas.stages.kinds.loading import LoadSpec
from robustbench_nas.stages.specs import DataRef, Stage, parse_spec
from robustbench_nas.store.run_folder import RunFolder

_MOST_REASONS = 6
_MOST_CHANGES = 3


def reasons_to_run_again(run: RunFolder, plan: Plan, pending: Collection[str]) -> list[str]:
    """Returns a line for each reason. A stage that only follows its parent gets none."""
    # Stages with one label, as in two tables with other settings, are matched in their order.
    earlier: dict[str, list[str]] = {}
    with suppress(InputError):
        for stage in run.manifest().stages:
            # A further evaluation replaces none, unless it is of other weights.
            if not (plan.adds_up and stage.parents):
                earlier.setdefault(stage.label, []).append(stage.key)
    labels: dict[str, list[str]] = {}
    for stage in plan.stages:
        before = namesakes.pop(0) if (namesakes := earlier.get(stage.label)) else None
        if stage.key in pending and not any(parent in pending for parent in stage.parents):
            reason = run.stage(stage.key).why_unfinished()
            if reason := reason or _difference(run, before, plan.specs[stage.key]):
                labels.setdefault(reason, []).append(stage.label)
    return [
        f"Running again, because {reason}: {first}" + f", and {len(rest)} more" * bool(rest)
        for reason, (first, *rest) in list(labels.items())[:_MOST_REASONS]
    ]


def _difference(run: RunFolder, key: str | None, spec: Stage) -> str | None:
    if key is None or key == spec.key or not run.stage(key).record_file.exists():
        return None
    try:
        before = parse_spec(run.stage(key).spec_file.read_bytes())
    except (OSError, ValueError):
        return None
    if isinstance(spec, LoadSpec) and isinstance(before, LoadSpec) and before.fingerprint != spec.fingerprint:
        return "the model's weights or code changed"
    changes = list(_changes(before, spec, "")) or list(_changes_of_behaviour(before, spec))
    return "; ".join(list(dict.fromkeys(changes))[:_MOST_CHANGES]) or None


def _changes_of_behaviour(before: Stage, after: Stage) -> Iterator[str]:
    earlier = {trace.plugin: trace for trace in before.traces}
    for trace in after.traces:
        if trace.plugin not in earlier:
            yield f"its result has no trace of {trace.plugin}"
        elif trace.run:
            yield f"{trace.plugin} does not repeat"
        else:
            yield from (f"{name} changed" for name in earlier[trace.plugin].changes(trace))


def _changes(before: Any, after: Any, name: str) -> Iterator[str]:
    if before == after:
        return
    if isinstance(after, Component) and isinstance(before, Component) and before.name == after.name:
        yield from _plugin_changes(before, after)
    elif isinstance(after, DataRef) and before.dataset == after.dataset:
        yield "the images changed"
    elif isinstance(after, Frozen) and type(before) is type(after) and not isinstance(after, Component):
        for field in type(after).model_fields:
            if field not in ("path", "traces"):
                inner = name if field in ("digest", "fingerprint") else field
                yield from _changes(getattr(before, field), getattr(after, field), inner)
    elif isinstance(after, tuple) and isinstance(before, tuple) and len(before) == len(after):
        for pair in zip(before, after, strict=True):
            yield from _changes(*pair, name)
    elif isinstance(after, int | float) and isinstance(before, int | float):
        yield f"{name} changed from {before} to {after}"
    else:
        yield "rbnas takes the network in another way" if name == "fine_tuning" else f"{name} changed"


def _plugin_changes(before: Component, after: Component) -> Iterator[str]:
    if is_object(after.name) and not is_repeatable(str(after.path)):
        yield f"the object {label(after.name)} cannot be fingerprinted"
    elif before.version != after.version:
        yield f"{label(after.name).partition(':')[0]} changed"
    for key in sorted(before.options.keys() | after.options.keys()):
        yield from _changes(before.options.get(key), after.options.get(key), f"{after.name}'s {key}")
    old, new = ({(used.name, used.digest) for used in plugin.uses} for plugin in (before, after))
    for name in sorted({name for name, _ in old ^ new}):
        yield f"{name} changed"
