"""Tying each stage to what the user's plugins in it do now, so that it is reused only while they do that."""

import json
import uuid
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.manifest import Manifest
from robustbench_nas.core.trace import OUTPUTS, Trace, is_close
from robustbench_nas.data.datasets import open_dataset
from robustbench_nas.plugins.components import named_by, target_of
from robustbench_nas.plugins.fingerprints import State
from robustbench_nas.plugins.objects import is_object, is_repeatable, label
from robustbench_nas.stages.inputs import open_data, open_given
from robustbench_nas.stages.kinds.evaluating import ShardSpec
from robustbench_nas.stages.replay import FAILED, Replay
from robustbench_nas.stages.specs import Stage
from robustbench_nas.stages.traces import Traced, Use, users_plugins, with_traces
from robustbench_nas.store.run_folder import RunFolder

_UNREPEATABLE = "gives other outputs for the same seed, so only an interrupted run reuses its results"
_FAILS = (
    "fails on a few images on the CPU, so its results are reused while its code, its state, and the files "
    "and variables that it names are the same"
)


class Tracer:
    """Replays each plugin once for a plan. A stored trace that differs only by rounding takes its place."""

    def __init__(
        self, data_dir: Path | None, run: RunFolder | None = None, grid: str = "", *, reports: bool = False
    ) -> None:
        """`grid` is the digest of the grid. A plan that only `reports` takes unrepeatable results too."""
        self._data_dir, self._run, self._grid, self._reports = data_dir, run, grid, reports
        self._known: dict[str, Trace] = {}
        self.advice: dict[str, None] = {}
        """Sentences on the plugins that their replay cannot vouch for."""

    def traced(self, spec: Traced, opened: nn.Module | None = None) -> Traced:
        """Returns `spec` with its traces. `opened` is the model of a load stage, which saves opening it."""
        uses = filter(_may_be_reused, users_plugins(spec))
        now = with_traces(spec, [self._trace(spec, use, opened) for use in uses])
        # A folder that was merged from several machines has a trace of each.
        for stored in self._stored if now.traces else ():
            if len(stored) == len(now.traces) and all(map(Trace.holds_for, stored, now.traces)):
                earlier = with_traces(spec, stored)
                if self._run and self._run.stage(earlier.key).record_file.exists():
                    return earlier
        return now

    def check_unchanged(self, spec: Stage) -> None:
        """Refuses a stage if a file that one of its plugins names was edited, and the plugin now differs."""
        spec = spec.evaluation if isinstance(spec, ShardSpec) else spec
        planned = {trace.plugin: trace for trace in spec.traces}
        for use in users_plugins(spec) if planned else ():
            if use.kind == "datasets" or is_object(use.plugin.name) or not (trace := planned.get(use.name)):
                continue
            named = named_by(State(target_of(use.kind, use.plugin), use.plugin.options), ())
            edited = [name for name in named if trace.named.get(name) not in (None, named[name])]
            # The plugin may have written that file itself.
            if edited and trace.changes(self._replayed(spec, use).model_copy(update={"named": trace.named})):
                raise InputError(f"{edited[0]} changed while rbnas was running. Run the command again.")

    def _trace(self, spec: Stage, use: Use, opened: nn.Module | None) -> Trace:
        if (name := repr((use, spec.data))) not in self._known:
            first = self._replayed(spec, use, opened)
            found = self._stored_like(first) or _what_repeats(first, self._replayed(spec, use))
            self._known[name] = self._stored_like(found) or found
            if found.run or FAILED in found.parts:
                self.advice[f"{label(use.plugin.name)} {_UNREPEATABLE if found.run else _FAILS}."] = None
        return self._known[name]

    def _replayed(self, spec: Stage, use: Use, opened: nn.Module | None = None) -> Trace:
        def given() -> nn.Module:
            assert use.given is not None
            dataset = open_dataset(spec.data.dataset, self._data_dir)
            return open_given(use.given, dataset)[0] if opened is None else opened

        info, images = open_data(spec.data, self._data_dir)
        return Replay(use.kind, use.plugin, info, images, use.threat, given if use.given else None).trace(
            use.name
        )

    def _stored_like(self, now: Trace) -> Trace | None:
        return next((one for stored in self._stored for one in stored if one.holds_for(now)), None)

    @cached_property
    def _stored(self) -> list[tuple[Trace, ...]]:
        """The traces of the folder's planned stages. Those that do not repeat count only to resume a run."""
        found: dict[str, tuple[Trace, ...]] = {}
        with suppress(InputError):
            for plan in [*self._run.plans(), *self._run.plans_of_other_profiles()] if self._run else ():
                assert self._run is not None
                resumes = plan.grid_digest == self._grid and (self._reports or _is_cut_short(self._run, plan))
                for stage in plan.stages:
                    with suppress(OSError, ValueError):
                        stored: Any = json.loads(self._run.stage(stage.key).spec_file.read_bytes())
                        traces = [one for one in stored.get("traces", ()) if resumes or not one["run"]]
                        found[repr(traces)] = tuple(map(Trace.model_validate, traces))
        return list(found.values())


def _may_be_reused(use: Use) -> bool:
    return not is_object(use.plugin.name) or is_repeatable(str(use.plugin.path))


def _what_repeats(first: Trace, second: Trace) -> Trace:
    """Leaves out what differs between two replays, such as the time, or a log that the plugin writes."""
    parts = {name: part if part == second.parts.get(name) else None for name, part in first.parts.items()}
    outputs = first.parts[OUTPUTS]
    parts[OUTPUTS] = outputs if outputs and is_close(outputs, second.parts[OUTPUTS]) else None
    # Variables differ from shell to shell, so they count only where the outputs cannot show their effect.
    is_seen = parts[OUTPUTS] and FAILED not in parts
    named = {
        name: None if found != first.named.get(name) or (is_seen and name[0] == "$") else found
        for name, found in second.named.items()
    }
    return Trace(
        plugin=first.plugin, parts=parts, named=named, run="" if parts[OUTPUTS] else uuid.uuid4().hex
    )


def _is_cut_short(run: RunFolder, plan: Manifest) -> bool:
    """Says whether a stage has yet to end. One that failed by itself has ended, and so have its children."""
    failed: set[str] = set()
    for key, stage in run.unfinished(plan.stages).items():
        failure = run.stage(key).failure()
        if failed.isdisjoint(stage.parents) and not (failure and failure.cause in ("error", "diverged")):
            return True
        failed.add(key)
    return False
