"""The search stage. With shared weights it trains; with any other scorer it asks for trials as stages."""

from functools import partial
from pathlib import Path
from typing import cast

from robustbench_nas.core.component import Component
from robustbench_nas.core.genotype import AnyGenotype, DartsGenotype, GenotypeNetwork
from robustbench_nas.core.manifest import PlannedStage, StagesNeededError
from robustbench_nas.core.results import ResultWarning, SearchResult, Trial, TrialResult
from robustbench_nas.core.values import derive_seed
from robustbench_nas.core.warning_codes import Code
from robustbench_nas.searching.loop import Search, TrialScorer, Unscored
from robustbench_nas.searching.scorers.trained import open_scorer
from robustbench_nas.searching.spaces.base import SearchSpace
from robustbench_nas.searching.spaces.opening import open_space
from robustbench_nas.stages.evaluating import Context
from robustbench_nas.stages.inputs import open_data
from robustbench_nas.stages.shared_scores import shared_trials
from robustbench_nas.stages.specs import SearchSpec, TrialSpec, TrialTraining
from robustbench_nas.stages.traces import asked_for_by
from robustbench_nas.store.atomic import write_atomically
from robustbench_nas.strategies.driver import start_strategy
from robustbench_nas.strategies.effects import estimate_effects

_waiting: dict[Path, Search] = {}
"""The searches that this process has left waiting for trials. Another process replays them."""


def forget_searches() -> None:
    _waiting.clear()


def search_stage(spec: SearchSpec, context: Context) -> tuple[SearchResult, float]:
    """The result, and the seconds that it cost."""
    info, _ = open_data(spec.data, context.data_dir)
    scorer, seed = open_scorer(spec.scorer), derive_seed(spec.seed, "search")
    space = open_space(spec.space, spec.settings, info)
    start = partial(
        start_strategy, spec.strategy, space.choices, spec.settings.trials, derive_seed(seed, "strategy")
    )
    if scorer.shares_weights:
        with shared_trials(spec, start().trials, context) as (shared, saved):
            outcome = Search(
                start, shared, trials=[Trial(**trial) for trial in saved.get("trials", ())]
            ).run()
        seconds, ops = context.checkpoints.seconds(), spec.settings.ops
    else:
        search = _waiting.pop(context.folder.path, None) or Search(
            start, _StagedTrials(spec, space, seed, context), scorer.rung_sizes(start().trials)[1:]
        )
        outcome, staged = search.run(), cast(_StagedTrials, search.scorer)
        needed = staged.ask_for(outcome if isinstance(outcome, Unscored) else Unscored([], 0))
        if isinstance(outcome, Unscored):
            _waiting[context.folder.path] = search
            raise StagesNeededError(needed, len(staged.seconds) / search.planned)
        seconds, ops = sum(staged.seconds.values()), ()
    assert not isinstance(outcome, Unscored)
    result, ranked = outcome
    found = spec.cap.first_within(ranked, info) if spec.cap else ranked[0]
    effects = estimate_effects(space.names, result.trials)
    result = result.model_copy(update={"genotype": found, "ops": ops, "effects": effects})
    if isinstance(result.genotype, DartsGenotype):
        write_atomically(context.folder.genotype_file.with_suffix(".txt"), f"{result.genotype}\n")
    write_atomically(context.folder.genotype_file, result.genotype.model_dump_json(indent=1))
    return result, seconds


def trial_spec(spec: SearchSpec, network: GenotypeNetwork, images: int, rung: int = 0) -> TrialSpec:
    """It names no strategy, so searches with one seed share the trials that they have in common."""
    assert spec.scorer is not None
    settings, held_out = spec.settings, spec.settings.held_out_images(images)
    judge: TrialTraining | Component = spec.scorer
    scorer = open_scorer(spec.scorer)
    if schedule := scorer.schedule(settings, rung, images - held_out):
        own = spec.scorer if callable(scorer) else None
        judge = TrialTraining(
            defense=spec.defense, settings=schedule, check_steps=settings.check_steps, scorer=own
        )
    return network_trial(spec, network, judge, held_out, "trials' images", ("trial",))


def network_trial(
    spec: SearchSpec,
    network: GenotypeNetwork,
    judge: TrialTraining | Component,
    held_out: int,
    split: str,
    stream: tuple[str | int, ...],
) -> TrialSpec:
    """A trial of a network of the search's space. `split` and `stream` name its two random streams."""
    ops = dict(zip(spec.settings.ops, spec.ops, strict=False))
    return TrialSpec(
        data=spec.data,
        threads=spec.threads,
        network=network,
        ops=tuple(ops[name] for name in network.ops),
        space=spec.space,
        judge=judge,
        threat=spec.threat,
        held_out=held_out,
        split_seed=derive_seed(spec.seed, split),
        seed=derive_seed(spec.seed, *stream),
    )


class _StagedTrials(TrialScorer):
    def __init__(self, spec: SearchSpec, space: SearchSpace, seed: int, context: Context) -> None:
        super().__init__(space, seed)
        self._spec, self._context, self._scorer = spec, context, open_scorer(spec.scorer)
        self._info, self._images = open_data(spec.data, context.data_dir)
        self.seconds: dict[str, float] = {}
        """What each trial that the search has used cost, whichever search ran it."""
        self._no_bounds: ResultWarning | None = None

    def why_nothing(self) -> str:
        return (
            f"{self._no_bounds.message} Leave that out of the space."
            if self._no_bounds
            else super().why_nothing()
        )

    def reward(self, genotype: AnyGenotype, rung: int) -> float | None:
        key, cap = self._trial(genotype, rung).key, self._spec.cap
        if (record := self._context.run.stage(key).record()) is None:
            return None
        assert isinstance(record.result, TrialResult)
        self.seconds[key] = record.seconds
        self._no_bounds = self._no_bounds or record.warning(Code.NO_BOUNDS)
        return self._scorer.reward(record.result) * (cap.discount(genotype, self._info) if cap else 1)

    def ask_for(self, unscored: Unscored) -> list[PlannedStage]:
        trials = [self._trial(genotype, unscored.rung) for genotype in unscored.genotypes]
        # No plan names them, so this list is what keeps them from being cleaned away.
        self._context.folder.write_trial_keys([*self.seconds, *(trial.key for trial in trials)])
        for trial in trials:
            write_atomically(self._context.run.stage(trial.key).spec_file, trial.model_dump_json())
        numbered = enumerate(trials, start=len(self.seconds) + 1)
        return [PlannedStage(key=trial.key, label=f"trial {number}") for number, trial in numbered]

    def _trial(self, genotype: AnyGenotype, rung: int) -> TrialSpec:
        network = GenotypeNetwork(genotype=genotype, size=self._spec.settings.size(self.space.kind))
        trial = trial_spec(self._spec, network, len(self._images), rung)
        return asked_for_by(self._spec, trial).in_folder(self._context.run)
