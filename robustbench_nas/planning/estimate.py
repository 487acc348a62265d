"""How long stages will take, from a few passes of each network timed on this machine."""

import math
import random
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import nn

from robustbench_nas.attacks.nearest.search import PASSES as DISTANCE_PASSES
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.component import Component
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.genotype import GenotypeNetwork
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.data.datasets import open_dataset
from robustbench_nas.models.building import Architecture, build_model, unchecked_network
from robustbench_nas.planning.speed import Speed, SpeedMeter
from robustbench_nas.planning.stage_graph import Plan
from robustbench_nas.plugins.components import create
from robustbench_nas.runtime.devices import free_memory
from robustbench_nas.search.spaces.cells import SearchSpace
from robustbench_nas.stages.inputs import open_data, open_given, trust_plugins
from robustbench_nas.stages.specs import (
    CorruptionSpec,
    DistanceSpec,
    EpochSpec,
    EvaluateSpec,
    LoadSpec,
    SearchedNetwork,
    SearchSpec,
    TrainSpec,
)
from robustbench_nas.strategies.driver import start_strategy

_EVALUATION_BATCH = 128
_THOROUGH_STEPS = 40
_CORRUPTION_PASSES = 0.4 * 19 * 5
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
            case SearchSpec(settings=settings):
                trials = start_strategy(
                    spec.strategy, SearchSpace(settings).choices, settings.trials, 0
                ).trials
                return trials * self._epoch(
                    spec, images, settings.check_steps if settings.robust_weight else 0
                )
            case TrainSpec():
                return spec.settings.epochs * self._epoch(spec, images, spec.settings.check_steps)
            case EvaluateSpec():
                return (
                    images * self._attack_passes(spec.attack) * self._speed(spec.source or spec.model).attack
                )
            case DistanceSpec():
                return images * DISTANCE_PASSES * self._speed(spec.model).attack
            case CorruptionSpec():
                return images * _CORRUPTION_PASSES * self._speed(spec.model).attack
        return 0.0

    def _epoch(self, spec: SearchSpec | TrainSpec, images: int, check_steps: int) -> float:
        speed, held = self._speed(spec.key), spec.settings.held_out_images(images)
        step = (self._defense_passes(spec.defense, spec.threat) - 1) * speed.attack + speed.training
        if spec.settings.awp and spec.settings.awp_from is None:
            step *= 2  # The defense runs once more, to find the worse weights.
        elif spec.settings.awp:
            step += speed.training * (1 - (spec.settings.awp_from or 0))
        if isinstance(spec, TrainSpec) and spec.settings.check == "thorough":
            check_steps += _THOROUGH_STEPS
        return (
            spec.settings.images_per_epoch(images - held) * step + held * (check_steps + 0.5) * speed.attack
        )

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
            assert isinstance(spec, SearchSpec | TrainSpec | LoadSpec)
            torch.set_num_threads(spec.threads)
            self._stage_speeds[key] = self._network_speed(spec)
        return self._stage_speeds[key]

    def _network_speed(self, spec: SearchSpec | TrainSpec | LoadSpec) -> Speed:
        info, _ = open_data(spec.data, self.data_dir)
        if isinstance(spec, LoadSpec):
            dataset = open_dataset(spec.data.dataset, self.data_dir)
            model, _ = open_given(spec.path, dataset)
            return self._meter.measure(lambda: model, lambda: model, info, _EVALUATION_BATCH)
        for key in (*spec.parents, spec.key):
            trust_plugins(self.specs[key])
        architecture, batch_size = self._typical_network(spec), spec.settings.batch_size
        name = f"{architecture.model_dump_json()} {info} {batch_size} {spec.threads}"
        if name not in self._speeds:
            self._speeds[name] = Speed(math.nan, math.nan)  # It stays so if the network fails.
            build = partial(build_model, architecture, info, seed=0)
            self._speeds[name] = self._meter.measure(
                build, partial(_outline, architecture, info), info, batch_size
            )
        return self._speeds[name]

    def _typical_network(self, spec: SearchSpec | TrainSpec) -> Architecture:
        """A random network stands in for one that a search has yet to sample or find."""
        if isinstance(spec, TrainSpec) and not isinstance(spec.network, SearchedNetwork):
            return spec.network
        search = self.specs[spec.parents[0]] if spec.parents else spec
        assert isinstance(search, SearchSpec)
        space, draw = SearchSpace(search.settings), random.Random(0)
        choice = [draw.randrange(options) for options in space.choices]
        if isinstance(spec, TrainSpec) and isinstance(spec.network, SearchedNetwork):
            genotype = space.final(choice, [0.0] * len(choice), seed=0)
            return GenotypeNetwork(genotype=genotype, size=spec.network.size)
        return GenotypeNetwork(genotype=space.sampled(choice), size=search.settings.size())


def _outline(architecture: Architecture, info: DataInfo) -> nn.Module:
    with torch.device("meta"):
        return unchecked_network(architecture, info)
