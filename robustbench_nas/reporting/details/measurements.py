"""A table for each measurement, from what its records say of themselves."""

from itertools import chain

import numpy as np

from robustbench_nas.core.manifest import CERTIFY
from robustbench_nas.core.results import Measured
from robustbench_nas.reporting.details.distances import with_curve, with_radii
from robustbench_nas.reporting.details.evaluated import EvaluatedRow, over_seeds
from robustbench_nas.reporting.details.table import DetailRow, DetailTable, Quantity
from robustbench_nas.reporting.results.statistic import distinct
from robustbench_nas.reporting.tables.legend import heading


def measurement_table(name: str, rows: list[EvaluatedRow]) -> DetailTable:
    sharing: dict[tuple[tuple[int, str], ...], list[EvaluatedRow]] = {}
    for row in rows:
        if keys := tuple(
            (run.seed, run.measurements[name]) for run in row.row.runs if name in run.measurements
        ):
            sharing.setdefault(keys, []).append(row)
    lines = [line for keys, same in sharing.items() for line in _lines(name, dict(keys), same, rows)]
    results = (rows[0].results.measured(key) for keys in sharing for _, key in keys)
    first = next(
        (one for one in results if isinstance(one, Measured)), Measured(title=name, scope="", figures={})
    )
    titles = dict.fromkeys(title for line in lines for title in line.values)
    return DetailTable(
        name=name,
        title=first.title,
        tested=first.tested,
        columns=tuple(Quantity(title=title, unit=first.unit) for title in titles),
        rows=tuple(lines),
        notes=first.notes,
    )


def _lines(
    name: str, keys: dict[int, str], same: list[EvaluatedRow], rows: list[EvaluatedRow]
) -> list[DetailRow]:
    """Makes the lines of the stages `keys`, which the rows in `same` share. The last has the warnings."""
    row, seeds = same[0], {seed: same[0].results.measured(key) for seed, key in keys.items()}
    done = [one for one in seeds.values() if isinstance(one, Measured)]
    section = f"{row.setting.dataset}, {done[0].scope}" if done else heading(row.setting)
    lines = [
        DetailRow(
            section=f"{row.name}, {section}" if line else section,
            name=line or row.name,
            values=over_seeds(
                {
                    seed: one.figures.get(line, {}) if isinstance(one, Measured) else one
                    for seed, one in seeds.items()
                },
                "Result",
            ),
        )
        for line in (done[0].figures if done else [""])
    ]
    clean = row.results.accuracy({run.seed: (run.clean,) for run in row.row.runs})
    doubts = [one.warnings for one in same] if name == "distances" else [clean.warnings]
    warnings = distinct(chain(*(one.warnings for one in done), *doubts))
    lines[-1] = lines[-1].model_copy(update={"warnings": warnings})
    if name == "distances" and done:
        found = [arrays["distance"] for arrays in map(row.arrays, keys.values()) if isinstance(arrays, dict)]
        lines[-1] = with_curve(lines[-1], np.concatenate(found), row, rows)
    if name == CERTIFY and row.setting.threat.smoothing:
        stored = [arrays for arrays in map(row.arrays, keys.values()) if isinstance(arrays, dict)]
        lines[0] = with_radii(lines[0], stored) if stored else lines[0]
    return lines
