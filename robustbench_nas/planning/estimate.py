"""How long stages will take, from a few passes of each network timed on this machine."""

import math
import random
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import nn

from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.component import Component
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.genotype import GenotypeNetwork
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.data.datasets import open_dataset
from robustbench_nas.evaluation.measurements.protocol import open_measurement
from robustbench_nas.models.building import Architecture, build_model, unchecked_network
from robustbench_nas.planning.speed import Speed, SpeedMeter
from robustbench_nas.planning.stage_graph import Plan
from robustbench_nas.plugins.components import create
from robustbench_nas.runtime.devices import free_memory
from robustbench_nas.searching.scorers.trained import open_scorer
from robustbench_nas.searching.spaces.base import SearchSpace
from robustbench_nas.searching.spaces.cells import CellSpace
from robustbench_nas.searching.spaces.opening import open_space
from robustbench_nas.stages.inputs import open_data, open_given, trust_plugins
from robustbench_nas.stages.searching import trial_spec
from robustbench_nas.stages.specs import (
    EpochSpec,
    EvaluateSpec,
    LoadSpec,
    MeasureSpec,
    ScoresSpec,
    SearchedNetwork,
    SearchSpec,
    TrainSpec,
    TrialSpec,
    TrialTraining,
)
from robustbench_nas.strategies.driver import start_strategy

_EVALUATION_BATCH = 128
_THOROUGH_STEPS = 40
_UNKNOWN_ATTACK_PASSES = 100


def estimate_seconds(
    plan: Plan, keys: Sequence[str], device: torch.device, data_dir: Path | None
) -> dict[str, float]:
    """NaN stands for a stage that could not be timed."""
    estimator = _Estimator(plan, device, data_dir)
    seconds = {}
    for key in keys:
        try:
            seconds[key] = estimator.stage(key)
        except InputError:
            raise
        except Exception:  # A broken plugin must fail its own stages, not the whole plan.
            seconds[key] = math.nan
    free_memory(device)
    return seconds


class _Estimator:
    def __init__(self, plan: Plan, device: torch.device, data_dir: Path | None) -> None:
        self.specs, self.device, self.data_dir = plan.specs, device, data_dir
        self._meter = SpeedMeter(device)
        self._speeds: dict[str, Speed] = {}
        self._stage_speeds: dict[str, Speed] = {}
        self._passes: dict[str, float] = {}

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
                epoch = self._epoch(spec, self._speed(key), spec.threat, images, spec.settings.check_steps)
                return spec.settings.epochs * epoch
            case EvaluateSpec():
                speed = self._speed(spec.source or spec.model)
                return images * self._attack_passes(spec.attack) * speed.attack
            case MeasureSpec():
                return images * open_measurement(spec.measurement).passes * self._speed(spec.model).attack
        return 0.0

    def _search(self, spec: SearchSpec, images: int, more_trials: int = 0) -> float:
        settings, scorer, space = spec.settings, open_scorer(spec.scorer), self._space(spec)
        trials = start_strategy(spec.strategy, space.choices, settings.trials, 0).trials + more_trials
        if scorer.shares_weights:
            check_steps = settings.check_steps if settings.robust_weight or spec.scorer else 0
            return trials * self._epoch(spec, self._network_speed(spec), spec.threat, images, check_steps)
        network = GenotypeNetwork(genotype=space.drawn(0), size=settings.size(space.kind))
        trust_plugins(spec)
        return sum(
            count * self._trial(trial_spec(spec, network, images, rung), images)
            for rung, count in enumerate(scorer.rung_sizes(trials))
        )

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
        step = (self._defense_passes(work.defense, threat) - 1) * speed.attack + speed.training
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
        if (name := attack.model_dump_json()) not in self._passes:
            self._passes[name] = getattr(create("attacks", attack), "passes", _UNKNOWN_ATTACK_PASSES)
        return self._passes[name]

    def _defense_passes(self, defense: Component, threat: ThreatModel) -> float:
        """Counted, by running the defense on a model that costs nothing."""
        # Step sizes and weights change no count, so a sweep over them is counted once.
        counts = {key: value for key, value in defense.options.items() if not isinstance(value, float)}
        if (name := f"{defense.name} {defense.version} {counts}") not in self._passes:
            calls: list[None] = []
            model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
            model.register_forward_hook(lambda *_: calls.append(None))
            ids = torch.arange(2)
            create("defenses", defense)(model, torch.zeros(2, 1, 8, 8), ids, threat, ImageGenerator(0, ids))
            self._passes[name] = len(calls)
        return self._passes[name]

    def _speed(self, key: str) -> Speed:
        if key not in self._stage_speeds:
            spec = self.specs[key]
            if isinstance(spec, EpochSpec):
                return self._speed(spec.training)
            assert isinstance(spec, TrainSpec | LoadSpec)
            self._stage_speeds[key] = self._network_speed(spec)
        return self._stage_speeds[key]

    def _network_speed(self, spec: SearchSpec | TrialSpec | TrainSpec | LoadSpec) -> Speed:
        torch.set_num_threads(spec.threads)
        info, _ = open_data(spec.data, self.data_dir)
        if isinstance(spec, LoadSpec):
            dataset = open_dataset(spec.data.dataset, self.data_dir)
            model, _ = open_given(spec.path, dataset)
            return self._meter.measure(lambda: model, lambda: model, info, _EVALUATION_BATCH)
        for stage in (*map(self.specs.__getitem__, spec.parents), spec):
            trust_plugins(stage)
        work = spec.judge if isinstance(spec, TrialSpec) else spec
        batch_size = _EVALUATION_BATCH if isinstance(work, Component) else work.settings.batch_size
        architecture = self._typical_network(spec)
        name = f"{architecture.model_dump_json()} {info} {batch_size} {spec.threads}"
        if name not in self._speeds:
            self._speeds[name] = Speed(math.nan, math.nan)  # It stays so if the network fails.
            build = partial(build_model, architecture, info, seed=0)
            self._speeds[name] = self._meter.measure(
                build, partial(_outline, architecture, info), info, batch_size
            )
        return self._speeds[name]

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
