"""The search stage. With shared weights it trains; with any other scorer it asks for trials as stages."""

import random
from functools import partial
from typing import Literal, cast

from robustbench_nas.core.component import Component
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.genotype import AnyGenotype, DartsGenotype, GenotypeNetwork, NetworkSize
from robustbench_nas.core.manifest import PlannedStage, StagesNeededError
from robustbench_nas.core.results import ResultWarning, Trial, TrialResult
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import derive_seed
from robustbench_nas.core.warning_codes import Code
from robustbench_nas.searching.loop import Search, TrialScorer, Unscored
from robustbench_nas.searching.scorers.trained import open_scorer
from robustbench_nas.searching.settings import SearchSettings
from robustbench_nas.searching.size_cap import SizeCap
from robustbench_nas.searching.spaces.base import SearchSpace
from robustbench_nas.searching.spaces.cells import CellSpace
from robustbench_nas.searching.spaces.opening import open_space
from robustbench_nas.stages.context import Computed, Context
from robustbench_nas.stages.inputs import open_data, trust_parts
from robustbench_nas.stages.kinds.trials import TrialSpec, TrialTraining
from robustbench_nas.stages.shared_weights import shared_trials
from robustbench_nas.stages.specs import (
    Planned,
    Stage,
)
from robustbench_nas.stages.traces import asked_for_by
from robustbench_nas.stages.work import Passes, Workload, steps_of
from robustbench_nas.store.atomic import write_atomically
from robustbench_nas.strategies.driver import start_strategy
from robustbench_nas.strategies.effects import estimate_effects

_TYPICAL_NETWORKS = 3  # Networks of one space differ severalfold in speed.


class SearchSpec(Stage):
    kind: Literal["search"] = "search"
    version: int = 2
    strategy: Component
    defense: Component
    ops: tuple[Component, ...]
    threat: ThreatModel
    settings: SearchSettings
    cap: SizeCap | None
    seed: int
    space: Component | None = None
    """None stands for the paper's cells."""
    scorer: Component | None = None
    """None stands for shared weights with the paper's reward."""

    def run(self, context: Context) -> Computed:
        info, _ = open_data(self.data, context.data_dir)
        scorer, seed = open_scorer(self.scorer), derive_seed(self.seed, "search")
        space = open_space(self.space, self.settings, info)
        start = partial(
            start_strategy, self.strategy, space.choices, self.settings.trials, derive_seed(seed, "strategy")
        )
        if scorer.shares_weights:
            with shared_trials(self, start().trials, context) as (shared, saved):
                outcome = Search(
                    start, shared, trials=[Trial(**trial) for trial in saved.get("trials", ())]
                ).run()
            seconds, ops = context.checkpoints.seconds(), self.settings.ops
        else:
            search = context.run.waiting.pop(self.key, None) or Search(
                start, _StagedTrials(self, space, seed, context), scorer.rung_sizes(start().trials)[1:]
            )
            outcome, staged = search.run(), cast(_StagedTrials, search.scorer)
            needed = staged.ask_for(outcome if isinstance(outcome, Unscored) else Unscored([], 0))
            if isinstance(outcome, Unscored):
                context.run.waiting[self.key] = search
                raise StagesNeededError(needed, len(staged.seconds) / search.planned)
            seconds, ops = sum(staged.seconds.values()), ()
        assert not isinstance(outcome, Unscored)
        result, ranked = outcome
        found = self.cap.first_within(ranked, info) if self.cap else ranked[0]
        effects = estimate_effects(space.names, result.trials)
        result = result.model_copy(update={"genotype": found, "ops": ops, "effects": effects})
        if isinstance(result.genotype, DartsGenotype):
            write_atomically(context.folder.genotype_file.with_suffix(".txt"), f"{result.genotype}\n")
        write_atomically(context.folder.genotype_file, result.genotype.model_dump_json(indent=1))
        return Computed(result, context.folder.genotype_file, seconds=seconds)

    def cost(self, planned: Planned, more_trials: int = 0) -> list[Passes]:
        """Random networks stand in for those that it has yet to try."""
        (info, images), settings = (data := open_data(self.data, planned.data_dir)), self.settings
        scorer, space = open_scorer(self.scorer), open_space(self.space, settings, info)
        trials = start_strategy(self.strategy, space.choices, settings.trials, 0).trials + more_trials
        if not scorer.shares_weights:
            typical = [self.drawn(info, settings.size(space.kind), seed) for seed in range(_TYPICAL_NETWORKS)]
            return [
                work.times(count / len(typical))
                for rung, count in enumerate(scorer.rung_sizes(trials))
                for network in typical
                for work in trial_spec(self, network, len(images), rung).cost(planned)
            ]
        draw, held_out = random.Random(0), settings.held_out_images(len(images))
        sampled = CellSpace(settings).sampled([draw.randrange(options) for options in space.choices])
        cells = GenotypeNetwork(genotype=sampled, size=settings.size())
        network = Workload.of(cells, data, self.threads, self.defense)
        passes = 0.4 + (settings.check_steps if self.scorer else 0)
        return [
            *steps_of(network, self.defense, self.threat, settings, trials, len(images) - held_out),
            Passes.over(network, held_out, trials * passes, settings.batch_size),
        ]

    def drawn(self, info: DataInfo, size: NetworkSize, seed: int = 0) -> GenotypeNetwork:
        """Returns a random network of its space."""
        self.trust()
        return GenotypeNetwork(genotype=open_space(self.space, self.settings, info).drawn(seed), size=size)

    def trust(self) -> None:
        trust_parts(self.space, self.settings.ops if self.ops else (), self.ops)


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
