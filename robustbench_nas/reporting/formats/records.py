"""A run's measured accuracies as flat records, for a data frame."""

from collections.abc import Iterator
from typing import Any

from robustbench_nas.reporting.results.run_results import RunResults
from robustbench_nas.reporting.results.statistic import Statistic
from robustbench_nas.reporting.results.tables import MeasuredRow

_CLEAN, _WORST_CASE = "clean", "worst case"


def flat_records(results: RunResults) -> Iterator[dict[str, Any]]:
    for table in results.tables:
        rows = ((group.setting, row) for group in table.measured for row in group.rows)
        for number, (setting, row) in enumerate(rows, start=1):
            context = {
                "table": table.name,
                "row": number,
                "dataset": setting.dataset,
                **setting.threat.flat(),
                "images": setting.images,
                "sweep": row.sweep.name if row.sweep else None,
                "sweep_value": row.sweep.value if row.sweep else None,
                "transfer_source": row.transfer_source,
                "reduced": results.run.reduced,
            }
            yield from (record | context for record in _row_records(row))


def _row_records(row: MeasuredRow) -> Iterator[dict[str, Any]]:
    for kind, attack, accuracy in _accuracies(row):
        missing = {gap.seed: gap.status for gap in accuracy.missing}
        for seed, model in row.models.items():
            if seed not in accuracy.by_seed and seed not in missing:
                continue
            warnings = row.warnings_by_seed[seed] + accuracy.warnings_by_seed[seed]
            yield {
                "network": row.network,
                "defense": row.defense,
                "attack": attack,
                "seed": seed,
                "accuracy": accuracy.by_seed.get(seed),
                "kind": kind,
                "status": missing.get(seed, "done"),
                "warnings": ", ".join(dict.fromkeys(warning.code for warning in warnings)),
                "model": model,
            }


def _accuracies(row: MeasuredRow) -> Iterator[tuple[str, str, Statistic]]:
    yield _CLEAN, _CLEAN, row.clean
    for column, accuracy in row.attacks.items():
        # An attack with one of our two names would be averaged with our records in a group-by.
        yield "attack", f"{column} (attack)" if column in (_CLEAN, _WORST_CASE) else column, accuracy
    yield _WORST_CASE, _WORST_CASE, row.worst_case
