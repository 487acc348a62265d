"""The result of each of a run's stages, or the reason that it has none. Each record is read once."""

from collections.abc import Iterable
from dataclasses import dataclass

from robustbench_nas.core.manifest import Manifest
from robustbench_nas.core.records import Environment, Record
from robustbench_nas.core.results import Caveat, ModelResult, Outcome
from robustbench_nas.core.verdict import worst_case, worst_case_accuracy
from robustbench_nas.reporting.figures import Figure, Gap, most_telling
from robustbench_nas.store.run_folder import RunFolder


@dataclass(frozen=True)
class Work:
    """What reports need of a search or a training. Trials and epochs would fill the memory."""

    seconds: float
    environment: Environment
    parameters: int | None
    held_out: float | None
    """The kept epoch's accuracy under the training's own PGD check."""
    warnings: tuple[Caveat, ...]


class StageResults:
    def __init__(self, run: RunFolder, manifest: Manifest) -> None:
        self._outcomes: dict[str, Outcome] = {}
        self._work: dict[str, Work] = {}
        self._paces: dict[str, float | None] = {}
        self._gaps: dict[str, Gap] = {}
        self._environments: dict[str, Environment] = {}
        for stage in manifest.stages:
            folder = run.stage(stage.key)
            if record := folder.record():
                self._keep(stage.key, record)
            elif failure := folder.failure():
                self._gaps[stage.key] = Gap(
                    status="diverged" if failure.cause == "diverged" else "failed",
                    message=f"{stage.label}: {failure.message}",
                )
            else:
                self._gaps[stage.key] = self._gap(*stage.parents)

    def _keep(self, key: str, record: Record) -> None:
        environment = self._environments.setdefault(record.environment.model_dump_json(), record.environment)
        result, self._paces[key] = record.result, record.pace
        if isinstance(result, Outcome):
            self._outcomes[key] = result
        else:
            parameters = held_out = None
            if isinstance(result, ModelResult):
                parameters = result.parameters
                held_out = result.epochs[result.kept_epoch - 1].robust if result.kept_epoch else None
            self._work[key] = Work(record.seconds, environment, parameters, held_out, result.warnings)

    def _gap(self, *keys: str) -> Gap:
        return most_telling(self._gaps[key] for key in keys if key in self._gaps)

    @property
    def environments(self) -> tuple[Environment, ...]:
        return tuple(self._environments.values())

    def work(self, key: str) -> Work | Gap:
        return self._work.get(key) or self._gap(key)

    def pace(self, keys: Iterable[str], units: int = 1) -> Figure | None:
        """Seconds for so many epochs or images. None if the stages are done, and had nothing to time."""
        paces = [self._paces[key] if key in self._paces else self._gap(key) for key in dict.fromkeys(keys)]
        timed = [pace if isinstance(pace, Gap) else pace * units for pace in paces if pace is not None]
        return Figure.over(timed) if timed else None

    def outcomes(self, keys: Iterable[str]) -> list[Outcome]:
        """Those that are done."""
        return [self._outcomes[key] for key in keys if key in self._outcomes]

    def survivors(self, keys: Iterable[str]) -> int | Gap:
        """The mask of images that are correct in every outcome. Part of them would flatter the model."""
        keys = list(keys)
        outcomes = self.outcomes(keys)
        return worst_case(outcomes) if len(outcomes) == len(keys) else self._gap(*keys)

    def worst_case(self, attacked: list[tuple[str, ...]]) -> Figure:
        """`accuracy` of the seeds that face an attack. With none, clean accuracy must not stand in."""
        return self.accuracy(attacked) if attacked else Figure.over([Gap(status="not run")])

    def accuracy(self, seeds: Iterable[tuple[str, ...]]) -> Figure:
        """Worst-case accuracy, given each seed's outcomes. Seeds that share their stages count once."""
        values: list[float | Gap] = []
        warnings: list[Caveat] = []
        for keys in dict.fromkeys(seeds):
            outcomes, mask = self.outcomes(keys), self.survivors(keys)
            values.append(mask if isinstance(mask, Gap) else worst_case_accuracy(outcomes))
            warnings += (warning for outcome in outcomes for warning in outcome.warnings)
        return Figure.over(values, warnings)
