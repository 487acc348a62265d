"""Writing a plan into a run folder, where workers and reports find it."""

import logging
from contextlib import suppress
from pathlib import Path

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.manifest import ADDING_UP, Manifest, Row
from robustbench_nas.core.text import printable
from robustbench_nas.grids.grid import Grid
from robustbench_nas.planning.budget.budget import Budget
from robustbench_nas.planning.plan import make_plan
from robustbench_nas.planning.stage_graph import Plan
from robustbench_nas.store.atomic import write_atomically
from robustbench_nas.store.joining import PlanJoiner
from robustbench_nas.store.live import live_stages
from robustbench_nas.store.run_folder import RunFolder
from robustbench_nas.store.versions import refuse_newer

log = logging.getLogger("robustbench_nas")


def store_specs(run: RunFolder, plan: Plan) -> None:
    """Writes finished stages' specs too, since a child reads its parent's, whose paths may have moved."""
    for key, spec in plan.specs.items():
        file, content = run.stage(key).spec_file, spec.model_dump_json().encode()
        if not file.exists() or file.read_bytes() != content:
            write_atomically(file, content)


def store_shards(run: RunFolder, plan: Plan) -> None:
    """Stores the shards. No manifest names them, so their evaluation's list saves them from cleaning."""
    for evaluation, keys in plan.shards.items():
        for key in keys:
            write_atomically(run.stage(key).spec_file, plan.specs[key].model_dump_json())
        run.stage(evaluation).write_trial_keys(keys)


def store_manifest(run: RunFolder, plan: Plan, grid: Grid, command: str, data_dir: Path | None) -> Manifest:
    """Stores `plan`, joined with what still holds of the grid's earlier one.

    That is the tables of an earlier `--only` of the very same grid, the rows of earlier evaluations, and the
    finished attacks on any model that stays.
    """
    manifest, joiner = _manifest_of(plan, grid, command), PlanJoiner([run])
    earlier = _stored_manifest(run)
    if earlier and earlier.grid_digest == grid.digest:
        planned = [table.name for table in plan.tables]
        if others := [table.name for table in earlier.tables if table.name not in planned]:
            kept = _manifest_of(
                _planned_anew(run, grid, others, data_dir, plan.budget), grid, earlier.command
            )
            manifest, order = joiner.join(kept, manifest), [table.name for table in grid.tables]
            tables = sorted(manifest.tables, key=lambda table: order.index(table.name))
            manifest = manifest.model_copy(update={"tables": tuple(tables)})
    with run.plans_locked():
        refuse_newer(run.manifest_file, Manifest)
        store_specs(run, plan)
        # Another command may have stored its plan meanwhile.
        if manifest.tables and (earlier := _stored_manifest(run)):
            if plan.adds_up:
                manifest = joiner.join(_lasting_rows(run, earlier, manifest), manifest)
            manifest = joiner.with_attacks_of(earlier, manifest)
        run.write_manifest(manifest)
    return manifest


def _manifest_of(plan: Plan, grid: Grid, command: str) -> Manifest:
    return Manifest(
        grid=grid.name,
        profile=grid.profile,
        grid_digest=grid.digest,
        grid_text=grid.text,
        command=command,
        reduced=grid.reduced,
        adds_up=plan.adds_up,
        tables=tuple(plan.tables),
        test_sets=plan.test_sets,
        stages=tuple(plan.stages),
    )


def _stored_manifest(run: RunFolder) -> Manifest | None:
    with suppress(InputError):
        return run.manifest()
    return None


def _lasting_rows(run: RunFolder, earlier: Manifest, new: Manifest) -> Manifest:
    """Returns the earlier evaluations, without the rows whose name `new` gives to other weights."""
    joiner, running, (table,), rows = PlanJoiner([run]), live_stages(run), new.tables, []
    finished = (_without_given_up(run, row, running) for one in earlier.tables for row in one.rows)
    for old in (row for row in finished if row.runs[0].attacks):
        namesakes = (
            row
            for row in table.rows
            if row.network == old.network and (row.dataset == old.dataset or row.test_set == old.test_set)
        )
        if not all(joiner.is_same_model(row, old) for row in namesakes):
            log.warning(
                "%s has changed, so its row at %s leaves the report. Another label would keep both.",
                printable(old.network),
                old.threat,
            )
        else:
            rows.append(old)
    columns = tuple(column for row in rows for column in row.runs[0].attacks)
    # The stages of the rows that stay come back with the earlier attacks.
    update = {"tables": (table.model_copy(update={"rows": tuple(rows), "columns": columns}),), "stages": ()}
    return earlier.model_copy(update=update)


def _without_given_up(run: RunFolder, row: Row, running: set[str]) -> Row:
    """Drops a row's failed or abandoned attacks, which would leave it without a worst case for good."""
    stages = row.runs[0]
    kept = {
        name: {
            column: key
            for column, key in getattr(stages, name).items()
            if key in running or run.stage(key).record()
        }
        for name in ADDING_UP
    }
    return row.model_copy(update={"runs": (stages.model_copy(update=kept),)})


def _planned_anew(
    run: RunFolder, grid: Grid, tables: list[str], data_dir: Path | None, budget: Budget | None
) -> Plan:
    """Plans the tables again, since their weights, data or plugins may have changed."""
    try:
        return make_plan(grid, tables, data_dir, run=run, reports=True, budget=budget)
    except InputError as error:
        log.warning(
            "The report leaves out %s; the results are kept. %s", ", ".join(tables), printable(str(error))
        )
        return Plan()
