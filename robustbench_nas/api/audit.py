"""An audit of a search's scorers: planning it, and gathering its finished stages."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from robustbench_nas.api.runs import Run, prepare_folder, settle_alone
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.records import Record
from robustbench_nas.core.results import SharedScores, TrialResult
from robustbench_nas.data.datasets import open_dataset
from robustbench_nas.execution.options import Execution
from robustbench_nas.grids.grid import Grid
from robustbench_nas.grids.reading import Layer
from robustbench_nas.planning.audit import AuditPlan, AuditPlanner
from robustbench_nas.reporting.audit.findings import BASELINES, Audit, Scores, Truth, audit
from robustbench_nas.reporting.audit.writing import write_audit
from robustbench_nas.reporting.results.tables import describe_hardware
from robustbench_nas.searching.scorers.trained import Training
from robustbench_nas.stages.searching import open_scorer, trial_reward
from robustbench_nas.stages.specs import SearchSpec, TrialSpec, TrialTraining
from robustbench_nas.store.samples import TrainedNetwork, TrainedSample


@dataclass(frozen=True)
class Sampling:
    networks: int
    seeds: int
    held_out: int | None


@dataclass
class AuditRun:
    run: Run
    planned: AuditPlan
    space: str
    stored: TrainedSample | None

    @property
    def report_folder(self) -> Path:
        return self.run.folder.root / "audit"

    def report(self, objective: Truth, command: str) -> Audit:
        """Every stage must be done."""
        sample = self.stored or self._sample()
        scores = {name: self._scores(*scoring) for name, scoring in self.planned.scorings.items()}
        findings = audit(sample, scores, objective, command)
        write_audit(findings, sample, self.report_folder)
        return findings

    def _records(self, keys: Sequence[str]) -> list[Record]:
        records = [record for key in keys if (record := self.run.folder.stage(key).record())]
        if len(records) < len(keys):
            raise InputError("Some of the audit's results are gone. Run the command again.")
        return records

    def _sample(self) -> TrainedSample:
        networks, all_records = [], []
        for keys in self.planned.trainings:
            spec, records = self.run.plan.specs[keys[0]], self._records(keys)
            assert isinstance(spec, TrialSpec)
            results = [record.result for record in records if isinstance(record.result, TrialResult)]
            seconds = fmean(record.pace or record.seconds for record in records)
            seeds = tuple(result.measures for result in results)
            networks.append(
                TrainedNetwork(network=spec.network, seeds=seeds, seconds=seconds, warnings=_codes(records))
            )
            all_records += records
        assert isinstance(spec, TrialSpec) and isinstance(spec.judge, TrialTraining)
        return TrainedSample(
            dataset=open_dataset(spec.data.dataset, self.run.execution.data_dir).info.name,
            fingerprint=spec.data.fingerprint,
            threat=spec.threat,
            space=self.space,
            defense=spec.judge.defense,
            train=spec.judge.settings.model_dump(mode="json"),
            held_out=spec.held_out,
            check_steps=spec.judge.check_steps,
            hardware=_hardware(all_records),
            networks=tuple(networks),
        )

    def _scores(self, search: SearchSpec, keys: Sequence[str]) -> Scores:
        records, scorer, values = self._records(keys), open_scorer(search.scorer), list[float]()
        for result in (record.result for record in records):
            if isinstance(result, SharedScores):
                values += result.rewards
            elif isinstance(result, TrialResult):
                values.append(trial_reward(result, scorer) if result.score is None else result.score)
        seconds = sum(record.seconds for record in records) / len(values)
        trains = isinstance(scorer, Training)
        failed = ("search-failed-trials",) * (trains and 0 in values)
        return Scores(values, seconds, _hardware(records), trains, _codes(records) + failed)


def plan_audit(
    keys: Layer,
    settings: Sequence[str],
    scorers: Sequence[str],
    sample: Sampling | TrainedSample,
    *,
    seed: int,
    out: Path,
    execution: Execution,
) -> AuditRun:
    """Without `scorers`, it audits the one that a search of the space would use."""
    grid = settle_alone("audit", keys | {"strategies": "random"}, settings, seed)
    execution = replace(execution, threads=grid.threads(()))
    (block,) = grid.tables[0].blocks.values()
    folder = prepare_folder(out, grid, execution)

    def planned(grid: Grid) -> AuditPlan:
        (block,) = grid.tables[0].blocks.values()
        planner = AuditPlanner(block, grid.folder, execution.data_dir, seed)
        if isinstance(sample, Sampling):
            genotypes = planner.train_a_sample(sample.networks, sample.seeds, sample.held_out)
        else:
            genotypes = planner.reuse(sample)
        for scorer in dict.fromkeys([*(scorers or [block.search.scorer_name]), *BASELINES]):
            planner.score(scorer, genotypes)
        planner.refuse_idle_keys()
        return planner.audit

    own = planned(grid)
    run = Run(folder, grid, own.plan, execution, lambda: planned(grid.with_fixed_defaults()).plan)
    return AuditRun(run, own, block.search.space, None if isinstance(sample, Sampling) else sample)


def _codes(records: Sequence[Record]) -> tuple[str, ...]:
    return tuple(sorted({warning.code for record in records for warning in record.result.warnings}))


def _hardware(records: Sequence[Record]) -> tuple[str, ...]:
    return tuple(sorted({describe_hardware(record.environment) for record in records}))
