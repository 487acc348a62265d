"""The search stage. With shared weights it trains; with any other scorer it asks for trials as stages."""

from functools import partial
from pathlib import Path

from robustbench_nas.core.component import Component
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.genotype import AnyGenotype, DartsGenotype, GenotypeNetwork
from robustbench_nas.core.manifest import PlannedStage, StagesNeededError
from robustbench_nas.core.results import SearchResult, TrialResult
from robustbench_nas.core.values import derive_seed
from robustbench_nas.plugins.components import create
from robustbench_nas.searching.loop import search
from robustbench_nas.searching.scorers.protocol import reward_of, squashed
from robustbench_nas.searching.scorers.trained import SharedWeights, Training, rung_sizes
from robustbench_nas.searching.spaces.opening import open_space
from robustbench_nas.searching.trials import TrialSearch, Unjudged
from robustbench_nas.stages.inputs import open_data
from robustbench_nas.stages.judging import Context
from robustbench_nas.stages.specs import SearchSpec, TrialSpec, TrialTraining
from robustbench_nas.store.atomic import write_atomically
from robustbench_nas.strategies.driver import start_strategy

_waiting: dict[Path, "_Trials"] = {}
"""The searches that this process has left waiting for trials. Another process replays them."""


def forget_searches() -> None:
    _waiting.clear()


def search_stage(spec: SearchSpec, context: Context) -> tuple[SearchResult, float]:
    """The result, and the seconds that it cost."""
    info, images = open_data(spec.data, context.data_dir)
    if isinstance(scorer := open_scorer(spec.scorer), SharedWeights):
        result = search(
            spec.strategy,
            images,
            spec.defense,
            spec.threat,
            spec.settings,
            info=info,
            cap=spec.cap,
            seed=derive_seed(spec.seed, "search"),
            device=context.device,
            checkpoints=context.checkpoints,
            progress=context.progress,
            objective=scorer.objective,
        )
        seconds = context.checkpoints.seconds()
    else:
        place = context.folder.path
        trials = _waiting.pop(place, None) or _Trials(spec, info, len(images), context)
        try:
            result, seconds = trials.search()
        except StagesNeededError:
            _waiting[place] = trials
            raise
    if isinstance(result.genotype, DartsGenotype):
        write_atomically(context.folder.genotype_file.with_suffix(".txt"), f"{result.genotype}\n")
    write_atomically(context.folder.genotype_file, result.genotype.model_dump_json(indent=1))
    return result, seconds


def open_scorer(scorer: Component | None) -> object:
    return create("scorers", scorer) if scorer else SharedWeights()


def trial_spec(spec: SearchSpec, network: GenotypeNetwork, images: int, rung: int = 0) -> TrialSpec:
    """It names no strategy, so searches with one seed share the trials that they have in common."""
    assert spec.scorer is not None
    settings, held_out = spec.settings, spec.settings.held_out_images(images)
    judge: TrialTraining | Component = spec.scorer
    if isinstance(scorer := open_scorer(spec.scorer), Training):
        schedule = scorer.schedule(settings, rung, images - held_out)
        judge = TrialTraining(defense=spec.defense, settings=schedule, check_steps=settings.check_steps)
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


def trial_reward(result: TrialResult, scorer: object) -> float:
    if isinstance(scorer, Training):
        return reward_of(result.measures, scorer.objective) if result.measures else 0.0
    assert result.score is not None
    return squashed(result.score)


class _Trials:
    def __init__(self, spec: SearchSpec, info: DataInfo, images: int, context: Context) -> None:
        self._spec, self._info, self._images, self._context = spec, info, images, context
        self._scorer, self._space = open_scorer(spec.scorer), open_space(spec.space, spec.settings, info)
        self._seconds: dict[str, float] = {}
        """What each trial that the search has used cost, whichever search ran it."""
        seed = derive_seed(spec.seed, "search")
        start = partial(
            start_strategy,
            spec.strategy,
            self._space.choices,
            spec.settings.trials,
            derive_seed(seed, "strategy"),
        )
        self._sizes = rung_sizes(start().trials, self._scorer)
        self._search = TrialSearch(start, self._space, seed, self._reward, self._sizes[1:])

    def search(self) -> tuple[SearchResult, float]:
        spec, outcome = self._spec, self._search.run()
        if isinstance(outcome, Unjudged):
            raise StagesNeededError(self._stored(outcome), len(self._seconds) / sum(self._sizes))
        result, ranked = outcome
        self._list_trials([])
        if spec.cap:
            within = spec.cap.first_within(ranked, self._info)
            result = result.model_copy(update={"genotype": within})
        return result, sum(self._seconds.values())

    def _trial(self, genotype: AnyGenotype, rung: int) -> TrialSpec:
        network = GenotypeNetwork(genotype=genotype, size=self._spec.settings.size(self._space.kind))
        return trial_spec(self._spec, network, self._images, rung)

    def _reward(self, genotype: AnyGenotype, rung: int) -> float | None:
        key, cap = self._trial(genotype, rung).key, self._spec.cap
        if (record := self._context.run.stage(key).record()) is None:
            return None
        assert isinstance(record.result, TrialResult)
        self._seconds[key] = record.seconds
        return trial_reward(record.result, self._scorer) * (cap.discount(genotype, self._info) if cap else 1)

    def _stored(self, unjudged: Unjudged) -> list[PlannedStage]:
        trials = [self._trial(genotype, unjudged.rung) for genotype in unjudged.genotypes]
        self._list_trials([trial.key for trial in trials])
        for trial in trials:
            write_atomically(self._context.run.stage(trial.key).spec_file, trial.model_dump_json())
        numbered = enumerate(trials, start=len(self._seconds) + 1)
        return [PlannedStage(key=trial.key, label=f"trial {number}") for number, trial in numbered]

    def _list_trials(self, awaited: list[str]) -> None:
        """No plan names them, so this list is what keeps them from being cleaned away."""
        self._context.folder.write_trial_keys([*self._seconds, *awaited])
