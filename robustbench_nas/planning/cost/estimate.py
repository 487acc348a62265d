"""How long stages will take, from a few passes of each network timed on this machine."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from torch import nn

from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.component import Component
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.genotype import GenotypeNetwork
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.data.datasets import open_dataset
from robustbench_nas.defenses.certified import IBP
from robustbench_nas.defenses.method import introduce
from robustbench_nas.evaluation.measurements.protocol import open_measurement
from robustbench_nas.evaluation.probes.gradient_errors import graph_nodes
from robustbench_nas.models.building import Architecture, build_model, unchecked_network
from robustbench_nas.planning.cost.speed import Speed, SpeedMeter, Workload
from robustbench_nas.planning.stage_graph import Plan
from robustbench_nas.plugins.components import create
from robustbench_nas.runtime.devices import free_memory
from robustbench_nas.searching.scorers.trained import open_scorer
from robustbench_nas.searching.spaces.base import SearchSpace
from robustbench_nas.searching.spaces.cells import CellSpace
from robustbench_nas.searching.spaces.opening import open_space
from robustbench_nas.stages.inputs import a_training_of, open_data, open_given, trust_plugins
from robustbench_nas.stages.searching import trial_spec
from robustbench_nas.stages.specs import (
    CandidateSpec,
    ChosenSpec,
    EpochSpec,
    EvaluateSpec,
    LoadSpec,
    MeasureSpec,
    ScoresSpec,
    SearchedNetwork,
    SearchSpec,
    Spec,
    TrainSpec,
    TrialSpec,
    TrialTraining,
)
from robustbench_nas.strategies.driver import start_strategy

_EVALUATION_BATCH = 128
_THOROUGH_STEPS = 40
_UNKNOWN_ATTACK_PASSES = 100
_PASSES_OF_INTERVALS = 3


def estimate_seconds(
    plan: Plan, keys: Sequence[str], device: torch.device, data_dir: Path | None
) -> dict[str, float]:
    """NaN stands for a stage that could not be timed."""
    seconds = Estimator(plan.specs, SpeedMeter(device), data_dir).stages(keys)
    free_memory(device)
    return seconds


class Passes(NamedTuple):
    """Those of the network in one step of a defense."""

    made: int
    kept: int
    """How many are in memory at once, for the loss's backward pass."""


class Estimator:
    """A stage's cost, in whatever unit `meter` gives for one image."""

    def __init__(
        self, specs: Mapping[str, Spec], meter: Callable[[Workload], Speed], data_dir: Path | None
    ) -> None:
        self.specs, self.meter, self.data_dir = specs, meter, data_dir
        self._workloads: dict[str, Workload] = {}
        self._attacks: dict[str, float] = {}
        self._defenses: dict[str, Passes] = {}

    def stages(self, keys: Sequence[str]) -> dict[str, float]:
        costs = {}
        for key in keys:
            try:
                costs[key] = self.stage(key)
            except InputError:
                raise
            except Exception:  # A broken plugin must fail its own stages, not the whole plan.
                costs[key] = math.nan
        return costs

    def training_step(self, key: str) -> tuple[Workload, Passes] | None:
        """What a stage that trains keeps in memory."""
        spec: Spec = a_training_of(self.specs[key]) or self.specs[key]
        if isinstance(spec, ScoresSpec | SearchSpec):
            search = spec.search if isinstance(spec, ScoresSpec) else spec
            spec = search if open_scorer(search.scorer).shares_weights else self._a_trial(search, 0)
        work = spec.judge if isinstance(spec, TrialSpec) else spec
        if isinstance(spec, SearchSpec | TrialSpec | TrainSpec) and isinstance(
            work, SearchSpec | TrainSpec | TrialTraining
        ):
            return self._workload(spec), self._defense_passes(work.defense, spec.threat)
        return None

    def stage(self, key: str) -> float:
        spec = self.specs[key]
        images = len(open_data(spec.data, self.data_dir)[1])
        match spec:
            case SearchSpec():
                return self._search(spec, images)
            case ScoresSpec():
                return self._search(spec.search, images, more_trials=len(spec.genotypes))
            case TrialSpec():
                return self._trial(spec, images)
            case TrainSpec():
                return self._training(spec, images)
            case CandidateSpec():
                held, speed = spec.training.settings.held_out_images(images), self._speed(key)
                return (
                    self._training(spec.training, images)
                    + held * self._attack_passes(spec.attack) * speed.attack
                )
            case ChosenSpec():
                tried = a_training_of(self.specs[spec.candidates[0]])
                if tried and tried.key != spec.trainings[0].key:
                    return fmean(self._training(training, images) for training in spec.trainings)
            case EvaluateSpec():
                speed = self._speed(spec.source or spec.model)
                return images * self._attack_passes(spec.attack) * speed.attack
            case MeasureSpec():
                return images * open_measurement(spec.measurement).passes * self._speed(spec.model).attack
        return 0.0

    def _training(self, spec: TrainSpec, images: int) -> float:
        speed = self._network_speed(spec)
        return spec.settings.epochs * self._epoch(spec, speed, spec.threat, images, spec.settings.check_steps)

    def _search(self, spec: SearchSpec, images: int, more_trials: int = 0) -> float:
        settings, scorer, space = spec.settings, open_scorer(spec.scorer), self._space(spec)
        trials = start_strategy(spec.strategy, space.choices, settings.trials, 0).trials + more_trials
        if scorer.shares_weights:
            check_steps = settings.check_steps if spec.scorer else 0
            return trials * self._epoch(spec, self._network_speed(spec), spec.threat, images, check_steps)
        return sum(
            count * self._trial(self._a_trial(spec, rung), images)
            for rung, count in enumerate(scorer.rung_sizes(trials))
        )

    def _a_trial(self, spec: SearchSpec, rung: int) -> TrialSpec:
        space, images = self._space(spec), len(open_data(spec.data, self.data_dir)[1])
        trust_plugins(spec)
        network = GenotypeNetwork(genotype=space.drawn(0), size=spec.settings.size(space.kind))
        return trial_spec(spec, network, images, rung)

    def _trial(self, spec: TrialSpec, images: int) -> float:
        speed, judge = self._network_speed(spec), spec.judge
        if not isinstance(judge, TrialTraining):
            return spec.held_out * speed.training
        epoch = self._epoch(judge, speed, spec.threat, images - spec.held_out, judge.settings.check_steps)
        return judge.settings.epochs * epoch + spec.held_out * (judge.check_steps + 1) * speed.attack

    def _epoch(
        self,
        work: SearchSpec | TrainSpec | TrialTraining,
        speed: Speed,
        threat: ThreatModel,
        images: int,
        check_steps: int,
    ) -> float:
        settings = work.settings
        held = settings.held_out_images(images)
        step = (self._defense_passes(work.defense, threat).made - 1) * speed.attack + speed.training
        if settings.awp and settings.awp_from is None:
            step *= 2  # The defense runs once more, to find the worse weights.
        elif settings.awp:
            step += speed.training * (1 - (settings.awp_from or 0))
        if not isinstance(work, SearchSpec) and work.settings.check == "thorough":
            check_steps += _THOROUGH_STEPS
        return settings.images_per_epoch(images - held) * step + held * (check_steps + 0.5) * speed.attack

    def _space(self, spec: SearchSpec) -> SearchSpace:
        return open_space(spec.space, spec.settings, open_data(spec.data, self.data_dir)[0])

    def _attack_passes(self, attack: Component | None) -> float:
        if attack is None:
            return 5
        if (name := attack.model_dump_json()) not in self._attacks:
            self._attacks[name] = getattr(create("attacks", attack), "passes", _UNKNOWN_ATTACK_PASSES)
        return self._attacks[name]

    def _defense_passes(self, defense: Component, threat: ThreatModel) -> Passes:
        """Counted, by running the defense on a model that costs nothing."""
        # Step sizes and weights change no count, so a sweep over them is counted once.
        counts = {key: value for key, value in defense.options.items() if not isinstance(value, float)}
        if (name := f"{defense.name} {defense.version} {counts}") not in self._defenses:
            outputs, ids, plugin = [], torch.arange(2), create("defenses", defense)
            model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
            model.register_forward_hook(lambda *call: outputs.append(call[-1].grad_fn))
            introduce(plugin, 2, 10, (1, 8, 8))
            nodes = set(
                graph_nodes(plugin(model, torch.zeros(2, 1, 8, 8), ids, threat, ImageGenerator(0, ids)))
            )
            # Intervals run the network on middles and on radii, and not through its own forward method.
            bounded = _PASSES_OF_INTERVALS if isinstance(plugin, IBP) else 0
            made = len(outputs) - bool(bounded) + bounded
            self._defenses[name] = Passes(made, max(1, len(nodes.intersection(outputs)) + bounded))
        return self._defenses[name]

    def _speed(self, key: str) -> Speed:
        """Of the stage's model, as it is attacked."""
        spec = a_training_of(self.specs[key]) or self.specs[key]
        if isinstance(spec, EpochSpec):
            return self._speed(spec.training)
        assert isinstance(spec, TrainSpec | LoadSpec)
        return self.meter(self._workload(spec)._replace(precision=None))

    def _network_speed(self, spec: SearchSpec | TrialSpec | TrainSpec) -> Speed:
        return self.meter(self._workload(spec))

    def _workload(self, spec: SearchSpec | TrialSpec | TrainSpec | LoadSpec) -> Workload:
        torch.set_num_threads(spec.threads)
        if isinstance(spec, LoadSpec):
            # The model is opened only if the meter has yet to see it, and no two are held at once.
            dataset, path = open_dataset(spec.data.dataset, self.data_dir), spec.path

            def given() -> nn.Module:
                return open_given(path, dataset)[0]

            return Workload(spec.key, given, given, dataset.info, _EVALUATION_BATCH)
        if spec.key not in self._workloads:
            self._workloads[spec.key] = self._new_workload(spec)
        return self._workloads[spec.key]

    def _new_workload(self, spec: SearchSpec | TrialSpec | TrainSpec) -> Workload:
        info, _ = open_data(spec.data, self.data_dir)
        for stage in (*map(self.specs.__getitem__, spec.parents), spec):
            trust_plugins(stage)
        work = spec.judge if isinstance(spec, TrialSpec) else spec
        size, precision = (
            (_EVALUATION_BATCH, None)
            if isinstance(work, Component)
            else (work.settings.batch_size, work.settings.precision)
        )
        architecture = self._typical_network(spec)
        name = f"{architecture.model_dump_json()} {info} {size} {spec.threads}"
        build = partial(build_model, architecture, info, seed=0)
        return Workload(name, build, partial(_outline, architecture, info), info, size, precision)

    def _typical_network(self, spec: SearchSpec | TrialSpec | TrainSpec) -> Architecture:
        """A random network stands in for one that a search has yet to sample or find."""
        if isinstance(spec, SearchSpec):
            cells, draw = CellSpace(spec.settings), random.Random(0)
            sampled = cells.sampled([draw.randrange(options) for options in cells.choices])
            return GenotypeNetwork(genotype=sampled, size=spec.settings.size())
        if not isinstance(spec.network, SearchedNetwork):
            return spec.network
        search = self.specs[spec.network.search]
        assert isinstance(search, SearchSpec)
        return GenotypeNetwork(genotype=self._space(search).drawn(0), size=spec.network.size)


def _outline(architecture: Architecture, info: DataInfo) -> nn.Module:
    with torch.device("meta"):
        return unchecked_network(architecture, info)
