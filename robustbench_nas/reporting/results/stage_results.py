"""The result of each of a run's stages, or the reason that it has none. Each record is read once."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from robustbench_nas.core.manifest import CERTIFY, Manifest, SeedRun
from robustbench_nas.core.records import Environment, Record
from robustbench_nas.core.results import (
    Contest,
    Effect,
    Measured,
    ModelResult,
    Outcome,
    ResultWarning,
    SearchResult,
)
from robustbench_nas.core.verdict import beside_proof, broken_proof, worst_case, worst_case_accuracy
from robustbench_nas.core.warning_codes import Code
from robustbench_nas.reporting.results.statistic import Missing, Statistic, most_telling
from robustbench_nas.store.arrays import read_arrays
from robustbench_nas.store.run_folder import RunFolder

_Stages = TypeVar("_Stages", bound=Hashable)


@dataclass(frozen=True)
class StageSummary:
    """What reports need of a search or a training. Keeping all its trials or epochs would fill memory."""

    seconds: float
    environment: Environment
    parameters: int | None
    multiply_adds: int | None
    is_trained: bool
    held_out: float | None
    """The kept epoch's accuracy under the training's own PGD check."""
    held_out_loss: float | None
    selection: Contest | None
    effects: tuple[Effect, ...]
    warnings: tuple[ResultWarning, ...]


class StageResults:
    def __init__(self, run: RunFolder, manifest: Manifest) -> None:
        self._run, self._outcomes = run, dict[str, Outcome]()
        self._summaries: dict[str, StageSummary] = {}
        self._details: dict[str, Measured] = {}
        self._paces: dict[str, float | None] = {}
        self._missing: dict[str, Missing] = {}
        self._environments: dict[str, Environment] = {}
        faults: dict[str, ResultWarning] = {}
        for stage in manifest.stages:
            folder = run.stage(stage.key)
            if inherited := next(filter(None, map(faults.get, stage.parents)), None):
                faults[stage.key] = inherited
            if record := folder.record():
                # Taking another epoch of a training costs nothing, but its model cost that training.
                if stage.key.startswith("epoch-") and (source := self._summaries.get(stage.parents[0])):
                    record = record.model_copy(update={"seconds": source.seconds})
                self._keep(stage.key, _with_fault(record, faults))
            elif failure := folder.failure():
                self._missing[stage.key] = Missing(
                    status="diverged" if failure.cause == "diverged" else "failed",
                    message=f"{stage.label}: {failure.message}",
                )
            else:
                self._missing[stage.key] = self._why_missing(*stage.parents)
        self._broken_proofs: dict[str, ResultWarning] = {}
        for seed in (seed for table in manifest.tables for row in table.rows for seed in row.runs):
            self._set_beside_its_proof(seed)

    def _set_beside_its_proof(self, run: SeedRun) -> None:
        key, keys = (
            run.measurements.get(CERTIFY, ""),
            self.done([run.clean, *run.attacks.values(), *run.earlier]),
        )
        if not (keys and (proof := self._details.get(key)) and proof.proved):
            return
        outcomes, proved = self.outcomes(keys), int(proof.proved, 16)
        if fault := broken_proof(outcomes, proved):
            self._broken_proofs[key] = fault
            self._missing[key] = Missing(status="failed", message=fault.message)
            del self._details[key]
        self._outcomes.update(zip(keys, beside_proof(outcomes, proved), strict=True))

    def certified(self, proofs: Mapping[int, str]) -> Statistic | None:
        """Returns the fraction of images that each seed's stage has proved, or None if none was planned."""
        values, warnings = dict[int, float | Missing](), dict[int, tuple[ResultWarning, ...]]()
        for seed, key in _once(proofs).items():
            if (proof := self._details.get(key)) is None:
                values[seed] = self._why_missing(key)
                warnings[seed] = tuple(filter(None, [self._broken_proofs.get(key)]))
            else:
                is_withdrawn = any(warning.code == Code.WITHDRAWN_PROOF for warning in proof.warnings)
                missing = Missing(status="not run" if is_withdrawn else "no bounds")
                values[seed] = proof.figures[""]["Proved"] if proof.proved else missing
                warnings[seed] = proof.warnings
        return Statistic.over(values, warnings) if proofs else None

    def _keep(self, key: str, record: Record) -> None:
        environment = self._environments.setdefault(record.environment.model_dump_json(), record.environment)
        result, self._paces[key] = record.result, record.pace
        if isinstance(result, Outcome):
            self._outcomes[key] = result
        elif isinstance(result, Measured):
            self._details[key] = result
        else:
            parameters = held_out = loss = selection = None
            if isinstance(result, ModelResult):
                parameters, loss, selection = result.parameters, result.held_out_loss, result.selection
                held_out = result.epochs[result.kept_epoch - 1].robust if result.kept_epoch else None
            self._summaries[key] = StageSummary(
                record.seconds,
                environment,
                parameters,
                result.multiply_adds if isinstance(result, ModelResult) else None,
                isinstance(result, ModelResult) and bool(result.epochs),
                held_out,
                loss,
                selection,
                result.effects if isinstance(result, SearchResult) else (),
                result.warnings,
            )

    def _why_missing(self, *keys: str) -> Missing:
        return most_telling(self._missing[key] for key in keys if key in self._missing)

    @property
    def environments(self) -> tuple[Environment, ...]:
        return tuple(self._environments.values())

    def summary(self, key: str) -> StageSummary | Missing:
        return self._summaries.get(key) or self._why_missing(key)

    def missing(self, key: str) -> Missing | None:
        return None if key in self._paces else self._why_missing(key)

    def warnings(self, key: str) -> tuple[ResultWarning, ...]:
        found = self._outcomes.get(key) or self._details.get(key)
        return found.warnings if found else ()

    def measured(self, key: str) -> Measured | Missing:
        return self._details.get(key) or self._why_missing(key)

    def cost(self, keys: Mapping[int, str], amount: Callable[[StageSummary], float]) -> Statistic:
        """Returns an amount that each seed's search or training has, such as its seconds."""
        summaries = {seed: self.summary(key) for seed, key in _once(keys).items()}
        return Statistic.over(
            {
                seed: found if isinstance(found, Missing) else amount(found)
                for seed, found in summaries.items()
            }
        )

    def known(
        self, keys: Mapping[int, str], amount: Callable[[StageSummary], float | None]
    ) -> Statistic | None:
        """Returns an amount that a stage may lack, or None if a finished one does."""
        done = (found for found in map(self.summary, keys.values()) if not isinstance(found, Missing))
        if any(amount(summary) is None for summary in done):
            return None
        return self.cost(keys, lambda summary: amount(summary) or 0)

    def pace(self, keys: Mapping[int, str], units: int = 1) -> Statistic | None:
        """Returns the seconds for so many epochs or images, or None if the stages had nothing to time."""
        timed: dict[int, float | Missing] = {}
        for seed, key in _once(keys).items():
            if key not in self._paces:
                timed[seed] = self._why_missing(key)
            elif (pace := self._paces[key]) is not None:
                timed[seed] = pace * units
        return Statistic.over(timed) if timed else None

    def selection(self, models: Iterable[str]) -> Contest | None:
        """Returns how a row's settings were chosen, which is the same for all its seeds."""
        summaries = (self._summaries.get(key) for key in models)
        return next((summary.selection for summary in summaries if summary), None)

    def balanced(self, seeds: Mapping[int, tuple[str, ...]]) -> Statistic:
        """Returns `accuracy` as a mean over the classes. Each seed's first stage is the clean one."""
        values: dict[int, float | Missing] = {}
        for seed, keys in _once(seeds).items():
            labels = read_arrays(self._run.stage(keys[0]).per_image_file).get("label")
            if isinstance(gap := self.survivors(keys), Missing) or labels is None:
                values[seed] = gap if isinstance(gap, Missing) else Missing(status="not run")
            else:
                correct = np.all([outcome.flags for outcome in self.outcomes(keys)], axis=0)
                values[seed] = float(
                    np.mean([correct[labels == label].mean() for label in np.unique(labels)])
                )
        return Statistic.over(values) if values else Statistic.not_run()

    def outcomes(self, keys: Iterable[str]) -> list[Outcome]:
        """Returns the outcomes of those of the stages that are done."""
        return [self._outcomes[key] for key in keys if key in self._outcomes]

    def done(self, keys: Iterable[str]) -> list[str]:
        return [key for key in keys if key in self._outcomes]

    def survivors(self, keys: Iterable[str]) -> int | Missing:
        """Returns the mask of images that are correct in every outcome, unless one of those is missing."""
        keys = list(keys)
        outcomes = self.outcomes(keys)
        return worst_case(outcomes) if len(outcomes) == len(keys) else self._why_missing(*keys)

    def accuracy(self, seeds: Mapping[int, tuple[str, ...]], not_run: Iterable[int] = ()) -> Statistic:
        """Returns the fraction of images that are correct in all of a seed's stages, given their keys."""
        values: dict[int, float | Missing] = dict.fromkeys(not_run, Missing(status="not run"))
        warnings: dict[int, tuple[ResultWarning, ...]] = {}
        for seed, keys in _once(seeds).items():
            outcomes, mask = self.outcomes(keys), self.survivors(keys)
            values[seed] = mask if isinstance(mask, Missing) else worst_case_accuracy(outcomes)
            warnings[seed] = tuple(warning for outcome in outcomes for warning in outcome.warnings)
        return Statistic.over(values, warnings) if values else Statistic.not_run()


def _once(seeds: Mapping[int, _Stages]) -> dict[int, _Stages]:
    """Keeps only the first of the seeds that share their stages, since they are one sample."""
    first: dict[_Stages, int] = {}
    for seed, stages in seeds.items():
        first.setdefault(stages, seed)
    return {seed: stages for stages, seed in first.items()}


def _with_fault(record: Record, faults: dict[str, ResultWarning]) -> Record:
    """Passes a device's fault on to all that is made from a stage. `faults` has the stages touched so far."""
    if own := record.warning(Code.POOLING_FAULT):
        faults[record.key] = own
    elif inherited := faults.get(record.key):
        return record.with_warning(inherited)
    return record
