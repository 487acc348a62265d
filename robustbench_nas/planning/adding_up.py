"""Keeping what earlier commands found: the rows of evaluations, and the attacks on any model."""

import logging
from contextlib import suppress

from robustbench_nas.core.manifest import ADDING_UP, Manifest, Row, SeedRun
from robustbench_nas.core.text import printable
from robustbench_nas.stages.specs import LoadSpec
from robustbench_nas.store.live import live_stages
from robustbench_nas.store.run_folder import RunFolder

log = logging.getLogger("robustbench_nas")


def added_to_earlier(run: RunFolder, earlier: Manifest, new: Manifest) -> Manifest:
    """Both manifests have one table. The specs of `new` must be stored already."""
    running = live_stages(run)
    (table,), old_rows = (
        new.tables,
        [_sure_part(run, row, running) for table in earlier.tables for row in table.rows],
    )
    weights = {(row.network, row.dataset): _weights(run, row.runs[0]) for row in table.rows}
    rows = {}
    for row in (row for row in old_rows if row.runs[0].attacks):
        if weights.get((row.network, row.dataset), own := _weights(run, row.runs[0])) == own:
            rows[row.network, row.test_set, row.threat] = row
        else:
            log.warning(
                "%s has changed, so its row at %s leaves the report. Another label would keep both.",
                printable(row.network),
                row.threat,
            )
    for row in table.rows:
        place = row.network, row.test_set, row.threat
        rows[place] = row.model_copy(update={"runs": (row.runs[0].after(rows.get(place, row).runs[0]),)})
    columns = dict.fromkeys(column for row in rows.values() for seed in row.runs for column in seed.attacks)
    table = table.model_copy(update={"rows": tuple(rows.values()), "columns": tuple(columns)})
    command = " && ".join(dict.fromkeys([*earlier.command.split(" && "), new.command]))
    return new.model_copy(
        update={"command": command, "tables": (table,), "test_sets": earlier.test_sets | new.test_sets}
    )


def with_earlier_attacks(run: RunFolder, earlier: Manifest, new: Manifest) -> Manifest:
    """`new`, with the finished attacks of `earlier` on its models, and all the stages that it names."""
    attacks: dict[tuple[object, ...], list[str]] = {}
    for row, seed in [(old, one) for table in earlier.tables for old in table.rows for one in old.runs]:
        keys = (key for key in (*seed.attacks.values(), *seed.earlier) if run.stage(key).record_file.exists())
        attacks.setdefault((_weights(run, seed), row.test_set, row.threat), []).extend(keys)

    def remembering(row: Row) -> Row:
        runs = (
            seed.remembering(attacks.get((_weights(run, seed), row.test_set, row.threat), ()))
            for seed in row.runs
        )
        return row.model_copy(update={"runs": tuple(runs)})

    tables = tuple(
        table.model_copy(update={"rows": tuple(map(remembering, table.rows))}) for table in new.tables
    )
    used = {key for table in tables for row in table.rows for seed in row.runs for key in seed.keys}
    stages = {stage.key: stage for stage in (*earlier.stages, *new.stages)}
    used |= {stage.key for stage in new.stages}
    for stage in reversed(stages.values()):  # Parents come before their children.
        used.update(stage.parents if stage.key in used else ())
    return new.model_copy(
        update={"tables": tables, "stages": tuple(stages[key] for key in stages if key in used)}
    )


def _weights(run: RunFolder, seed: SeedRun) -> object:
    """Equal for one function, even under other threads or another limit."""
    if seed.model.startswith("load-"):
        with suppress(OSError, ValueError):
            spec = LoadSpec.model_validate_json(run.stage(seed.model).spec_file.read_bytes())
            return spec.fingerprint, spec.changed_reads
    return seed.model


def _sure_part(run: RunFolder, row: Row, running: set[str]) -> Row:
    """An attack that failed or was given up would otherwise leave its row without a worst case for good."""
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
