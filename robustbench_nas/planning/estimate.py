"""How long stages will take, from a few passes of each network timed on this machine."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.component import Component
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.genotype import GenotypeNetwork
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.data.datasets import open_dataset
from robustbench_nas.models.building import Architecture, build_model
from robustbench_nas.planning.plan import Plan
from robustbench_nas.plugins.components import create
from robustbench_nas.search.spaces.cells import SearchSpace
from robustbench_nas.stages.inputs import open_data, open_given
from robustbench_nas.stages.specs import EvaluateSpec, LoadSpec, SearchedNetwork, SearchSpec, TrainSpec
from robustbench_nas.strategies.driver import start_strategy

_LONG_ENOUGH = 0.3  # seconds; a batch that takes this long shows the cost of an image well enough
_EVALUATION_BATCH = 128
_UNKNOWN_ATTACK_PASSES = 100


@dataclass(frozen=True)
class _Speed:
    """Seconds per image for a pass forward and back."""

    attack: float
    training: float


def estimate_seconds(
    plan: Plan, keys: Sequence[str], device: torch.device, data_dir: Path | None
) -> dict[str, float]:
    estimator = _Estimator(plan, device, data_dir)
    seconds = {}
    for key in keys:
        try:
            seconds[key] = estimator.stage(key)
        except InputError:
            raise
        except Exception:  # A broken plugin must fail its own stages, not the whole plan.
            seconds[key] = 0.0
    return seconds


class _Estimator:
    def __init__(self, plan: Plan, device: torch.device, data_dir: Path | None) -> None:
        self.specs, self.device, self.data_dir = plan.specs, device, data_dir
        self._speeds: dict[str, _Speed] = {}
        self._stage_speeds: dict[str, _Speed] = {}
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
        return 0.0

    def _epoch(self, spec: SearchSpec | TrainSpec, images: int, check_steps: int) -> float:
        speed, held = self._speed(spec.key), spec.settings.held_out_images(images)
        step = (self._defense_passes(spec.defense, spec.threat) - 1) * speed.attack + speed.training
        if spec.settings.awp:  # It runs the defense once more, to find the worse weights.
            step *= 2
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
        if (name := f"{defense.name} {counts}") not in self._passes:
            calls: list[None] = []
            model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
            model.register_forward_hook(lambda *_: calls.append(None))
            ids = torch.arange(2)
            create("defenses", defense)(model, torch.zeros(2, 1, 8, 8), ids, threat, ImageGenerator(0, ids))
            self._passes[name] = len(calls)
        return self._passes[name]

    def _speed(self, key: str) -> _Speed:
        if key not in self._stage_speeds:
            spec = self.specs[key]
            assert not isinstance(spec, EvaluateSpec)
            torch.set_num_threads(spec.threads)
            self._stage_speeds[key] = self._network_speed(spec)
        return self._stage_speeds[key]

    def _network_speed(self, spec: SearchSpec | TrainSpec | LoadSpec) -> _Speed:
        info, _ = open_data(spec.data, self.data_dir)
        if isinstance(spec, LoadSpec):
            model, _ = open_given(spec.path, open_dataset(spec.data.dataset, self.data_dir))
            return _measure(model, info, _EVALUATION_BATCH, self.device)
        architecture, batch_size = self._typical_network(spec), spec.settings.batch_size
        name = f"{architecture.model_dump_json()} {info} {batch_size} {spec.threads}"
        if name not in self._speeds:
            model = build_model(architecture, info, seed=0)
            self._speeds[name] = _measure(model, info, batch_size, self.device)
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


def _measure(model: nn.Module, info: DataInfo, batch_size: int, device: torch.device) -> _Speed:
    model.to(device)

    def seconds(images: int, *, training: bool) -> float:
        x: Tensor = torch.full((images, info.channels, info.height, info.width), 0.5, device=device)
        model.train(training)
        started = time.perf_counter()
        loss = model(x.requires_grad_()).sum()
        loss.backward(inputs=None if training else [x])
        assert x.grad is not None
        x.grad.sum().item()  # waits for the device
        return time.perf_counter() - started

    def settled(images: int, *, training: bool) -> float:
        # The first pass of a shape also chooses kernels.
        return min(seconds(images, training=training) for _ in range(2))

    images = 2
    while (attack := settled(images, training=False)) < _LONG_ENOUGH and images < batch_size:
        images = min(4 * images, batch_size)
    return _Speed(attack / images, settled(images, training=True) / images)
