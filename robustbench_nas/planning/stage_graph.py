"""A plan: stages by their keys, and the tables that they fill."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from robustbench_nas.core.manifest import ImageSet, PlannedStage, Table
from robustbench_nas.planning.budget.budget import Budget
from robustbench_nas.stages.specs import Stage
from robustbench_nas.stages.tracer import Tracer
from robustbench_nas.store.run_folder import RunFolder


class Note(NamedTuple):
    """What the terminal may say of a search or a training."""

    settings: str
    """Its threat model, its defense and the keys that were chosen. A report's method has these too."""
    findings: tuple[str, ...]
    """What rbnas noticed about the user's code."""


@dataclass
class Plan:
    tables: list[Table] = field(default_factory=list)
    specs: dict[str, Stage] = field(default_factory=dict)
    stages: list[PlannedStage] = field(default_factory=list)
    """Parents come before their children."""
    run: RunFolder | None = None
    """The folder that it is for, which may hold stages under earlier keys."""
    notes: dict[str, Note] = field(default_factory=dict)
    processes: dict[str, int] = field(default_factory=dict)
    """For each training that is to run in several."""
    shards: dict[str, list[str]] = field(default_factory=dict)
    """The shards of each stage that has any. No manifest names them."""
    test_sets: dict[str, ImageSet] = field(default_factory=dict)
    advice: dict[str, None] = field(default_factory=dict)
    """Sentences for the user, each once."""
    adds_up: bool = False
    """Whether its rows join those that earlier commands left in the folder."""
    tracer: Tracer | None = None
    budget: Budget | None = None
    winners: dict[str, bool] = field(default_factory=dict)
    """The stage of each race's first seed, and whether only known networks raced."""

    def add(
        self, spec: Stage, title: str, note: Note | None = None, *, opened: nn.Module | None = None
    ) -> str:
        """`opened` is the model of a load stage."""
        if self.tracer:
            spec = self.tracer.traced(spec, opened)
            self.advice |= self.tracer.advice
        spec = spec.in_folder(self.run) if self.run else spec
        if spec.key not in self.specs:
            self.specs[spec.key] = spec
            self.stages.append(PlannedStage(key=spec.key, label=title, parents=spec.parents))
            if note:
                self.notes[spec.key] = note
        return spec.key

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
            run=self.run,
            notes=self.notes,
            processes={key: self.processes[key]} if key in self.processes else {},
            advice=self.advice,
            budget=self.budget,
        )
