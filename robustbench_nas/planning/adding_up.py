"""Keeping the rows that earlier `rbnas evaluate` commands put in a run folder."""

import logging
from contextlib import suppress

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.manifest import ADDING_UP, Manifest, PlannedStage, Row
from robustbench_nas.core.text import printable
from robustbench_nas.stages.specs import SPEC, LoadSpec
from robustbench_nas.store.run_folder import RunFolder

log = logging.getLogger("robustbench_nas")


def added_to_earlier(run: RunFolder, new: Manifest) -> Manifest:
    """Both manifests have one table. The specs of `new` must be stored already."""
    try:
        earlier = run.manifest()
    except InputError:
        return new
    (table,), old_rows = (
        new.tables,
        [_finished_part(run, row) for table in earlier.tables for row in table.rows],
    )
    weights = {(row.network, row.dataset): _weights(run, row) for row in table.rows}
    rows = {}
    for row in (row for row in old_rows if row.runs[0].attacks):
        if weights.get((row.network, row.dataset), own := _weights(run, row)) == own:
            rows[row.network, row.test_set, row.threat] = row
        else:
            log.warning(
                "%s has changed, so its row at %s leaves the report.", printable(row.network), row.threat
            )
    for row in table.rows:
        place = row.network, row.test_set, row.threat
        rows[place] = row.model_copy(update={"runs": (row.runs[0].after(rows.get(place, row).runs[0]),)})
    columns = dict.fromkeys(column for row in rows.values() for seed in row.runs for column in seed.attacks)
    used = {key for row in rows.values() for seed in row.runs for key in seed.keys}
    return new.model_copy(
        update={
            "command": " && ".join(dict.fromkeys([*earlier.command.split(" && "), new.command])),
            "tables": (table.model_copy(update={"rows": tuple(rows.values()), "columns": tuple(columns)}),),
            "stages": _with_parents(used, [*earlier.stages, *new.stages]),
        }
    )


def _weights(run: RunFolder, row: Row) -> str | None:
    with suppress(OSError, ValueError):
        spec = SPEC.validate_json(run.stage(row.runs[0].model).spec_file.read_bytes())
        return spec.fingerprint if isinstance(spec, LoadSpec) else None
    return None


def _finished_part(run: RunFolder, row: Row) -> Row:
    """An attack that failed or was given up would otherwise leave its row without a worst case for good."""
    stages = row.runs[0]
    kept = {
        name: {column: key for column, key in getattr(stages, name).items() if run.stage(key).record()}
        for name in ADDING_UP
    }
    return row.model_copy(update={"runs": (stages.model_copy(update=kept),)})


def _with_parents(keys: set[str], stages: list[PlannedStage]) -> tuple[PlannedStage, ...]:
    keys = keys | {parent for stage in stages if stage.key in keys for parent in stage.parents}
    return tuple({stage.key: stage for stage in stages if stage.key in keys}.values())
