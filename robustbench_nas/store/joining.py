"""Joining two plans of one grid: those of two folders, or of two commands on one folder."""

import json
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.manifest import STAGE_KEY, Manifest, Row, SeedRun, Table
from robustbench_nas.core.trace import OUTPUTS, Trace
from robustbench_nas.core.values import digest
from robustbench_nas.store.run_folder import RunFolder

# Seeds of one row may differ in these, and still be samples of the same experiment.
_FREE_FIELDS = ("seed", "threads", "path")
# A model that is loaded under other values of these is still the same function.
_NOT_OF_THE_WEIGHTS = ("format", "version", "data", "threads", "path", "traces")


class PlanJoiner:
    """Joins plans whose specs are stored in `runs`.

    It refuses to put seeds with different settings in one row, where they would be averaged.
    """

    def __init__(self, runs: Sequence[RunFolder]) -> None:
        self._runs = runs
        self._behaviours: list[Trace] = []

    def join(self, first: Manifest, second: Manifest) -> Manifest:
        """Returns the tables, rows and seeds of both. Where both fill one cell, the second's stage has it."""
        if first.profile != second.profile:
            raise InputError(f"the profiles are {first.profile} and {second.profile}.")
        tables = {table.name: table for table in first.tables}
        for table in second.tables:
            known = tables.get(table.name)
            tables[table.name] = self._join_tables(known, table, second.adds_up) if known else table
        digests = sorted({first.grid_digest, second.grid_digest})
        commands = [*first.command.split(" && "), *second.command.split(" && ")]
        reduced = first.reduced or ""
        if second.reduced and second.reduced not in reduced:
            reduced = f"{reduced} {second.reduced}".strip()
        return second.model_copy(
            update={
                "grid_digest": digests[0] if len(digests) == 1 else digest(digests),
                "command": " && ".join(dict.fromkeys(commands)),
                "reduced": reduced or None,
                "tables": tuple(tables.values()),
                "test_sets": first.test_sets | second.test_sets,
                "stages": tuple({stage.key: stage for stage in (*first.stages, *second.stages)}.values()),
            }
        )

    def with_attacks_of(self, earlier: Manifest, plan: Manifest) -> Manifest:
        """Adds the finished attacks of `earlier` on the models of `plan`, so what they broke stays broken."""
        attacks: dict[Hashable, list[str]] = {}
        for row, run in _runs_of(earlier):
            keys = filter(self._is_finished, (*run.attacks.values(), *run.earlier))
            attacks.setdefault((self.weights(run), row.test_set, row.threat), []).extend(keys)

        def remembering(row: Row) -> Row:
            runs = (
                run.remembering(attacks.get((self.weights(run), row.test_set, row.threat), ()))
                for run in row.runs
            )
            return row.model_copy(update={"runs": tuple(runs)})

        tables = (
            table.model_copy(update={"rows": tuple(map(remembering, table.rows))}) for table in plan.tables
        )
        plan = plan.model_copy(update={"tables": tuple(tables)})
        stages = {stage.key: stage for stage in (*earlier.stages, *plan.stages)}
        used = {stage.key for stage in plan.stages}.union(*(run.keys for _, run in _runs_of(plan)))
        for stage in reversed(stages.values()):  # Parents come before their children.
            used.update(stage.parents if stage.key in used else ())
        return plan.model_copy(update={"stages": tuple(stages[key] for key in stages if key in used)})

    def weights(self, run: SeedRun, *, with_outputs: bool = True) -> str:
        """Identifies a run's model, even if it was loaded with other threads or for other images."""
        with suppress(InputError):
            if "fingerprint" in (spec := self._spec(run.model)):
                own = {
                    name: value for name, value in spec.items() if value and name not in _NOT_OF_THE_WEIGHTS
                }
                for trace in spec.get("traces", ()):
                    if not trace["plugin"].startswith(spec["data"]["dataset"]["name"]):
                        trace["parts"] |= {} if with_outputs else {OUTPUTS: None}
                        own["trace"] = self._behaviour(trace), trace["run"]
                return digest(own)
        return run.model

    def is_same_model(self, *rows: Row) -> bool:
        """Says whether the rows have one model. Its outputs can be compared only on the same images."""
        with_outputs = len({row.test_set for row in rows}) == 1
        return len({self.weights(row.runs[0], with_outputs=with_outputs) for row in rows}) == 1

    def _behaviour(self, stored: dict[str, Any]) -> str:
        """Gives one name to the traces that differ only by rounding."""
        trace = Trace.model_validate(stored)
        for number, known in enumerate(self._behaviours, start=1):
            if known.holds_for(trace) and trace.holds_for(known):
                return f"behaviour {number} of {trace.plugin}"
        self._behaviours.append(trace)
        return self._behaviour(stored)

    def _is_finished(self, key: str) -> bool:
        return any(run.stage(key).record_file.exists() for run in self._runs)

    def _join_tables(self, first: Table, second: Table, adds_up: bool) -> Table:
        if first.layout != second.layout:
            raise InputError(f"table {first.name} has the layouts {first.layout} and {second.layout}.")
        rows = dict(_identified(first.rows, adds_up))
        for identity, row in _identified(second.rows, adds_up):
            known = rows.get(identity, row)
            if adds_up and self.weights(known.runs[0]) == self.weights(row.runs[0]):
                rows[identity] = row.model_copy(update={"runs": (row.runs[0].after(known.runs[0]),)})
                continue
            if difference := self._difference(known, row):
                raise InputError(f"in table {first.name}, {row.network} + {row.defense} {difference}")
            runs = {run.seed: run for run in known.runs}
            runs |= {run.seed: run.remembering(runs.get(run.seed, run).earlier) for run in row.runs}
            rows[identity] = row.model_copy(update={"runs": tuple(runs[seed] for seed in sorted(runs))})
        columns = dict.fromkeys((*first.columns, *second.columns))
        return second.model_copy(update={"columns": tuple(columns), "rows": tuple(rows.values())})

    def _difference(self, first: Row, second: Row) -> str | None:
        by_seed = {run.seed: run for run in first.runs}
        shared = [(by_seed[run.seed], run) for run in second.runs if run.seed in by_seed]
        if shared and all(_is_same(*pair) for pair in shared):
            return None  # Equal keys prove equal settings.
        one, other = next((pair for pair in shared if not _is_same(*pair)), (first.runs[0], second.runs[0]))
        ours, theirs = self._settings(one), self._settings(other)
        for name in ours | theirs:
            if name not in ours or name not in theirs:
                return (
                    f"has {name} on one side only. If different versions of rbnas made the folders, first "
                    "run the older one's command again with this version, which reuses its results."
                )
            if ours[name] != theirs[name]:
                return f"has {name} = {ours[name]!r} and {theirs[name]!r}."
        may_be_rounding = any(".traces." in name for name in ours)
        return f"has different stages for seed {one.seed}." if shared and not may_be_rounding else None

    def _settings(self, run: SeedRun) -> dict[str, Any]:
        """Returns all that one seed's results depend on, by dotted names."""
        return dict(
            self._flattened("", run.model_dump(exclude={"seed", "search", "counted", "targeted", "earlier"}))
        )

    def _flattened(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, str) and re.fullmatch(STAGE_KEY, value):
            value = self._spec(value)
            value["traces"] = sorted(map(self._behaviour, value.get("traces", ())))
        if isinstance(value, dict | list) and value:
            for part, item in value.items() if isinstance(value, dict) else enumerate(value):
                # A plugin's option counts, whatever it is called.
                if part not in _FREE_FIELDS or name.endswith(("options", "attacks")):
                    yield from self._flattened(f"{name}.{part}".lstrip("."), item)
        else:
            yield name, value

    def _spec(self, key: str) -> Any:
        for run in self._runs:
            with suppress(FileNotFoundError, ValueError):
                return json.loads(run.stage(key).spec_file.read_bytes())
        raise InputError(
            f"the spec.json of {key} is missing or damaged. Run its command again to restore it."
        )


def _is_same(one: SeedRun, other: SeedRun) -> bool:
    return one.model_dump(exclude={"earlier"}) == other.model_dump(exclude={"earlier"})


def _runs_of(plan: Manifest) -> Iterator[tuple[Row, SeedRun]]:
    return ((row, run) for table in plan.tables for row in table.rows for run in row.runs)


def _identified(rows: Sequence[Row], adds_up: bool) -> Iterator[tuple[tuple[str, int], Row]]:
    """Pairs each row with its name. Rows of the same name are told apart by their order."""
    seen: Counter[str] = Counter()
    naming = {"network", "test_set", "threat"} if adds_up else None
    for row in rows:
        called = row.model_dump_json(include=naming, exclude={"runs"})
        seen[called] += 1
        yield (called, seen[called]), row
