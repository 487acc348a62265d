"""Writing a plan into a run folder, where workers and reports find it."""

import logging
from contextlib import suppress
from pathlib import Path

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.manifest import Manifest
from robustbench_nas.core.text import printable
from robustbench_nas.grids.grid import Grid
from robustbench_nas.planning.adding_up import added_to_earlier, with_earlier_attacks
from robustbench_nas.planning.plan import make_plan
from robustbench_nas.planning.stage_graph import Plan
from robustbench_nas.stages.specs import ShareSpec
from robustbench_nas.store.atomic import write_atomically
from robustbench_nas.store.run_folder import RunFolder
from robustbench_nas.store.versions import refuse_newer

log = logging.getLogger("robustbench_nas")


def store_specs(run: RunFolder, plan: Plan) -> None:
    """Finished stages get theirs too: a child reads its parent's spec, whose paths may have moved."""
    for key, spec in plan.specs.items():
        file, content = run.stage(key).spec_file, spec.model_dump_json().encode()
        if not file.exists() or file.read_bytes() != content:
            write_atomically(file, content)


def store_shares(run: RunFolder, plan: Plan) -> None:
    """No manifest names them, so their evaluation's list keeps them from being cleaned away."""
    shares: dict[str, list[str]] = {}
    for key, spec in plan.specs.items():
        if isinstance(spec, ShareSpec):
            write_atomically(run.stage(key).spec_file, spec.model_dump_json())
            shares.setdefault(spec.evaluation.key, []).append(key)
    for evaluation, keys in shares.items():
        run.stage(evaluation).write_trial_keys(keys)


def store_manifest(run: RunFolder, plan: Plan, grid: Grid, command: str, data_dir: Path | None) -> Manifest:
    """Tables that an earlier `--only` of the very same grid planned stay, as do earlier evaluations."""
    tables, stages, test_sets = {table.name: table for table in plan.tables}, plan.stages, plan.test_sets
    with suppress(InputError):
        earlier = run.manifest()
        others = [table.name for table in earlier.tables if table.name not in tables]
        if others and earlier.grid_digest == grid.digest:
            kept = _planned_anew(run, grid, others, data_dir)
            tables = {table.name: table for table in kept.tables} | tables
            stages = list({stage.key: stage for stage in (*kept.stages, *stages)}.values())
            test_sets = kept.test_sets | test_sets
            known = command in earlier.command.split(" && ")
            command = earlier.command if known else f"{earlier.command} && {command}"
    manifest = Manifest(
        grid=grid.name,
        profile=grid.profile,
        grid_digest=grid.digest,
        grid_text=grid.text,
        command=command,
        reduced=grid.reduced,
        adds_up=plan.adds_up,
        tables=tuple(tables[table.name] for table in grid.tables if table.name in tables),
        test_sets=test_sets,
        stages=tuple(stages),
    )
    with run.plans_locked():
        refuse_newer(run.manifest_file, Manifest)
        store_specs(run, plan)
        with suppress(InputError):
            earlier = run.manifest()
            manifest = added_to_earlier(run, earlier, manifest) if plan.adds_up else manifest
            manifest = with_earlier_attacks(run, earlier, manifest) if manifest.tables else manifest
        run.write_manifest(manifest)
    return manifest


def _planned_anew(run: RunFolder, grid: Grid, tables: list[str], data_dir: Path | None) -> Plan:
    """Their weights, data or plugins may have changed."""
    try:
        return make_plan(grid, tables, data_dir, run=run)
    except InputError as error:
        log.warning(
            "The report leaves out %s; the results are kept. %s", ", ".join(tables), printable(str(error))
        )
        return Plan()
