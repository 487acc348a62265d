"""All the details that a run has."""

from robustbench_nas.core.manifest import Manifest
from robustbench_nas.reporting.details.attacks import comparison_table, targeted_table
from robustbench_nas.reporting.details.candidates import candidate_table
from robustbench_nas.reporting.details.classes import class_table
from robustbench_nas.reporting.details.effects import effect_table
from robustbench_nas.reporting.details.evaluated import evaluated_rows
from robustbench_nas.reporting.details.measurements import measurement_table
from robustbench_nas.reporting.details.norms import norm_table
from robustbench_nas.reporting.details.table import DetailTable
from robustbench_nas.reporting.results.model_groups import ModelGroups
from robustbench_nas.reporting.results.stage_results import StageResults
from robustbench_nas.store.run_folder import RunFolder

_TABLES = (norm_table, class_table, targeted_table, comparison_table, candidate_table)


def gather_details(
    manifest: Manifest, groups: ModelGroups, results: StageResults, run: RunFolder
) -> tuple[DetailTable, ...]:
    rows = evaluated_rows(manifest, groups, results, run)
    measured = dict.fromkeys(name for row in rows for run in row.row.runs for name in run.measurements)
    tables = [*(measurement_table(name, rows) for name in measured), *(make(rows) for make in _TABLES)]
    tables.append(effect_table(manifest, results))
    return tuple(table for table in tables if table.rows)
