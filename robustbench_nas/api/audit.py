"""An audit of a search's scorers: planning it, and gathering its finished stages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, get_args

import torch

from robustbench_nas.api.arguments import Arguments
from robustbench_nas.api.runs import Run, prepare_folder, resolve_alone
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.paths import PathLike, user_path
from robustbench_nas.core.records import Record
from robustbench_nas.core.results import SharedScores, TrialResult
from robustbench_nas.core.warning_codes import Code
from robustbench_nas.data.datasets import open_dataset
from robustbench_nas.execution.options import Execution
from robustbench_nas.grids.reading import Layer, overrides_from
from robustbench_nas.planning.audit import AuditPlan, AuditPlanner
from robustbench_nas.plugins.options import PluginRef
from robustbench_nas.plugins.registry import Kind, available, singular
from robustbench_nas.reporting.audit.findings import BASELINES, Audit, Scores, Truth, audit
from robustbench_nas.reporting.audit.writing import write_audit
from robustbench_nas.reporting.results.tables import describe_hardware
from robustbench_nas.searching.scorers.trained import open_scorer
from robustbench_nas.stages.kinds.searching import SearchSpec
from robustbench_nas.stages.kinds.trials import TrialTraining
from robustbench_nas.store.samples import (
    FEWEST_NETWORKS,
    MOST_NETWORKS,
    TrainedNetwork,
    TrainedSample,
    read_sample,
)


@dataclass(frozen=True)
class Sampling:
    space: str | None
    scorers: Sequence[str]
    """The scorers to audit. Without any, it audits the one that a search of the space would use."""
    networks: int | None
    seeds: int | None
    held_out: int | None
    stored: Path | None
    """An earlier audit's sample, in place of new trainings."""
    seed: int

    def __post_init__(self) -> None:
        limits = {"networks": (FEWEST_NETWORKS, MOST_NETWORKS), "seeds": (1, 20), "held_out": (2, 10**9)}
        for name, (least, most) in limits.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and least <= value <= most):
                raise InputError(f"{name} is a whole number from {least} to {most:,}, not {value!r:.40}.")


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
        """Writes the audit's findings, and returns them. Every stage must be done."""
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
            spec, records = self.planned.trials[keys[0]], self._records(keys)
            results = [record.result for record in records if isinstance(record.result, TrialResult)]
            seconds = fmean(record.pace or record.seconds for record in records)
            seeds = tuple(result.measures for result in results)
            networks.append(
                TrainedNetwork(network=spec.network, seeds=seeds, seconds=seconds, warnings=_codes(records))
            )
            all_records += records
        assert isinstance(spec.judge, TrialTraining)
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
                values.append(
                    scorer.reward(result) if scorer.trains or result.score is None else result.score
                )
        seconds = sum(record.seconds for record in records) / len(values)
        trains = scorer.trains and not scorer.shares_weights
        failed = (Code.SEARCH_FAILED_TRIALS.value,) if trains and 0 in values else ()
        return Scores(values, seconds, _hardware(records), trains, _codes(records) + failed)


def audit_search(
    *,
    dataset: Any = None,
    eps: float | str | None = None,
    norm: str | None = None,
    space: Any = None,
    scorers: Sequence[Any] = (),
    recipe: Any = None,
    defense: Any = None,
    networks: int | None = None,
    seeds: int | None = None,
    held_out: int | None = None,
    sample: PathLike | None = None,
    objective: Truth = "loss",
    seed: int = 0,
    set: Mapping[str, Any] | None = None,
    out: PathLike = "runs/audit",
    device: str | torch.device = "auto",
    data_dir: PathLike | None = None,
    workers: int | None = None,
    slurm: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Train sampled networks properly, and say whether each scorer would have ranked them so.

    The arguments are the flags of `rbnas audit-search`, and the result is what its `--json` prints.

    >>> small = {"space": "residual:max_multiply_adds=2e4", "set": {"train.epochs": 1}}
    >>> found = rb.audit_search(dataset="digits", eps=0.1, scorers=["parameters"], networks=5, seeds=1,
    ...                         workers=1, progress=False, **small)
    >>> [row["scorer"] for row in found["scorers"]]
    ['parameters', 'multiply-adds']
    """
    arguments = Arguments(lone_split="train")
    given = {"dataset": dataset, "eps": eps, "norm": norm, "recipe": recipe, "defenses": defense}
    keys = arguments.layer(given, "The arguments")
    overrides = overrides_from(arguments.changes(set).items())
    named = arguments.layer({"space": space, "scorer": scorers}, "The arguments")
    if objective not in get_args(Truth):
        raise InputError(f"The objective is loss, robust or clean, not {objective!r:.40}.")
    stored, names = user_path(sample) if sample else None, named.get("scorer", [])
    sampling = Sampling(
        named.get("space"),
        [names] if isinstance(names, str) else names,
        networks,
        seeds,
        held_out,
        stored,
        seed,
    )
    execution = arguments.execution(device, data_dir, workers, slurm)
    with arguments.calling(progress, stored=True) as console:
        audit = plan_audit(keys, overrides, sampling, user_path(out), execution)
        audit.run.estimate(console)
        if failed := audit.run.start("rb.audit_search(...)", console).failed:
            raise RuntimeError(" ".join(failure.message for failure in failed.values()))
        return audit.report(objective, "rb.audit_search(...)").model_dump(mode="json")


def plan_audit(
    keys: Layer, overrides: Layer, sampling: Sampling, out: Path, execution: Execution
) -> AuditRun:
    space, seed, stored = (
        sampling.space,
        sampling.seed,
        read_sample(sampling.stored) if sampling.stored else None,
    )
    if stored:
        trains = any(overrides.get(key) for key in ("train", "network"))
        describes = keys.get("recipe") or keys.get("defenses")
        if trains or describes or sampling.networks or sampling.seeds or sampling.held_out:
            raise InputError("The networks of --sample are trained already. Leave out what describes that.")
        space = space or _installed("spaces", stored.space)
        keys = keys | {name: keys.get(name) or value for name, value in stored.threat.flat().items()}
        keys["dataset"] = keys.get("dataset") or _installed("datasets", stored.dataset)
    keys = keys | {"strategies": "random", "search": {"space": space} if space else None}
    grid = resolve_alone("audit", keys, overrides, seed)
    execution = replace(execution, threads=grid.threads(()))
    (block,) = grid.tables[0].blocks.values()
    folder = prepare_folder(out, grid, execution)
    planner = AuditPlanner(block, grid.folder, folder, execution.data_dir, seed, grid.digest)
    if stored:
        genotypes = planner.reuse(stored)
    else:
        genotypes = planner.train_a_sample(sampling.networks or 30, sampling.seeds or 2, sampling.held_out)
    for scorer in dict.fromkeys([*(sampling.scorers or [block.search.scorer_name]), *BASELINES]):
        planner.score(scorer, genotypes)
    planner.refuse_idle_keys()
    run = Run(folder, grid, planner.audit.plan, execution)
    return AuditRun(run, planner.audit, block.search.space, stored)


def _installed(kind: Kind, stored: str) -> str:
    """Refuses a plugin that is not installed, since a sample may come from anyone and must run no file."""
    if PluginRef.parse(stored).name not in available(kind):
        raise InputError(
            f"The sample's {singular(kind)} is {stored!r}, which is not installed. "
            f"Name it with --{singular(kind)}."
        )
    return stored


def _codes(records: Sequence[Record]) -> tuple[str, ...]:
    return tuple(sorted({warning.code for record in records for warning in record.result.warnings}))


def _hardware(records: Sequence[Record]) -> tuple[str, ...]:
    return tuple(sorted({describe_hardware(record.environment) for record in records}))
