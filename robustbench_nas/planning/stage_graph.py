"""A plan: stages by their keys, and the tables that they fill."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from robustbench_nas.core.manifest import ImageSet, PlannedStage, Table
from robustbench_nas.stages.inputs import a_training_of
from robustbench_nas.stages.specs import (
    SPEC,
    Spec,
)
from robustbench_nas.store.run_folder import RunFolder


@dataclass
class Plan:
    tables: list[Table] = field(default_factory=list)
    specs: dict[str, Spec] = field(default_factory=dict)
    stages: list[PlannedStage] = field(default_factory=list)
    """Parents come before their children."""
    run: RunFolder | None = None
    """The folder that it is for, which may hold stages under earlier keys."""
    notes: dict[str, str] = field(default_factory=dict)
    """For each search and training: its threat model, and what was chosen for it."""
    processes: dict[str, int] = field(default_factory=dict)
    """For each training that is to run in several."""
    test_sets: dict[str, ImageSet] = field(default_factory=dict)
    advice: dict[str, None] = field(default_factory=dict)
    """Sentences for the user, each once."""
    adds_up: bool = False
    """Whether its rows join those that earlier commands left in the folder."""

    def add(self, spec: Spec, title: str, note: str = "") -> str:
        spec = spec.in_folder(self.run) if self.run else spec
        if spec.key not in self.specs:
            self.specs[spec.key] = spec
            self.stages.append(PlannedStage(key=spec.key, label=title, parents=spec.parents))
            if note:
                self.notes[spec.key] = note
        return spec.key

    @cached_property
    def begun_trainings(self) -> dict[int, set[str]]:
        """The keys of those in the folder that have a checkpoint or a result, by their `batch_parts`."""
        found: dict[int, set[str]] = {}
        for key in self.run.stored_keys() if self.run else ():
            assert self.run is not None
            stage = self.run.stage(key)
            if key.startswith(("train-", "candidate-")) and (
                stage.record_file.exists() or stage.checkpoint_file.exists()
            ):
                with suppress(OSError, ValueError):
                    if training := a_training_of(SPEC.validate_json(stage.spec_file.read_bytes())):
                        found.setdefault(training.settings.batch_parts, set()).add(training.key)
        return found

    def stages_of(self, table: Table) -> set[str]:
        keys = {key for row in table.rows for run in row.runs for key in run.keys}
        for stage in reversed(self.stages):
            keys.update(stage.parents if stage.key in keys else ())
        return keys

    def leading_to(self, key: str) -> "Plan":
        """Just the stage `key` and its parents, with no tables."""
        needed = (*self.specs[key].parents, key)
        return Plan(
            [],
            {k: self.specs[k] for k in needed},
            [s for s in self.stages if s.key in needed],
            notes=self.notes,
            processes={key: self.processes[key]} if key in self.processes else {},
            advice=self.advice,
        )
