"""A run's rows, each with the stages and per-image results behind it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from robustbench_nas.core.manifest import Manifest, Row, SeedRun
from robustbench_nas.core.results import ResultWarning
from robustbench_nas.reporting.results.model_groups import ModelGroup, ModelGroups, Setting
from robustbench_nas.reporting.results.stage_results import StageResults
from robustbench_nas.reporting.results.statistic import Missing, Statistic, distinct
from robustbench_nas.store.arrays import read_arrays
from robustbench_nas.store.run_folder import RunFolder

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class EvaluatedRow:
    row: Row
    group: ModelGroup
    results: StageResults
    run: RunFolder

    @property
    def setting(self) -> Setting:
        return self.group.setting

    @property
    def name(self) -> str:
        row = self.row
        return row.network if row.defense == "pretrained" else f"{row.network} + {row.defense}"

    @property
    def models(self) -> tuple[str, ...]:
        return tuple(run.model for run in self.row.runs)

    def outcomes(self, run: SeedRun) -> tuple[str, ...]:
        """Returns the clean stage and those of all attacks on the seed's model, in any table."""
        return self.group.models[run.model].outcomes

    @cached_property
    def worst_case(self) -> Statistic:
        return self.results.accuracy({run.seed: self.outcomes(run) for run in self.row.runs})

    @property
    def is_attacked(self) -> bool:
        return all(len(self.outcomes(run)) > 1 for run in self.row.runs)

    @property
    def warnings(self) -> tuple[ResultWarning, ...]:
        return distinct(self.group.warnings(self.row) + self.worst_case.warnings)

    def arrays(self, key: str) -> Arrays | Missing:
        if gap := self.results.missing(key):
            return gap
        message = f"An earlier rbnas kept no answers. Delete stages/{key}, and run the command again."
        older = Missing(status="not run", message=message)
        return read_arrays(self.run.stage(key).per_image_file) or older


def evaluated_rows(
    manifest: Manifest, groups: ModelGroups, results: StageResults, run: RunFolder
) -> list[EvaluatedRow]:
    split = groups.split(row for table in manifest.tables for row in table.rows)
    return [EvaluatedRow(row, group, results, run) for group, rows in split for row in rows]


def once(rows: list[EvaluatedRow], wanted: Callable[[EvaluatedRow], object]) -> Iterator[EvaluatedRow]:
    """Returns the `wanted` rows, without those that repeat a model and a setting in another table."""
    return iter({(row.models, row.setting): row for row in rows if wanted(row)}.values())


def over_seeds(seeds: Mapping[int, Mapping[str, float] | Missing], first: str) -> dict[str, Statistic]:
    """Turns each seed's values into each column's statistic. If none is done, the column `first` says why."""
    titles = dict.fromkeys(
        title for found in seeds.values() if not isinstance(found, Missing) for title in found
    )
    return {
        title: Statistic.over(
            {
                seed: found if isinstance(found, Missing) else found[title]
                for seed, found in seeds.items()
                if isinstance(found, Missing) or title in found
            }
        )
        for title in titles or [first]
    }
