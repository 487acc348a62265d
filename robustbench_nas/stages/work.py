"""The work that a stage's cost is counted in: training steps and gradient passes, over so many images."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import nn

from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.component import Component
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import DivergedError
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.data.images import Images
from robustbench_nas.defenses.certified import IBP
from robustbench_nas.defenses.method import introduce
from robustbench_nas.evaluation.probes.gradient_errors import graph_nodes
from robustbench_nas.models.building import LIBRARIES, Architecture, build_model, unchecked_network
from robustbench_nas.models.classifier import as_classifier
from robustbench_nas.models.defended import defended, wraps
from robustbench_nas.plugins.components import create
from robustbench_nas.training.loop.examples import Examples
from robustbench_nas.training.settings import LoopSettings, TrainSettings
from robustbench_nas.training.step.averaging import WeightAverage
from robustbench_nas.training.step.view import find_view
from robustbench_nas.training.trainer import Trainer
from robustbench_nas.training.validation.amounts import checking_passes

_USUAL_BATCH, _UNKNOWN_ATTACK_PASSES, _PASSES_OF_INTERVALS = 128, 100, 3


class Workload(NamedTuple):
    """A network, with its data and its threads."""

    name: str
    """Networks of one name cost the same."""
    info: DataInfo
    images: Images
    threads: int
    build: Callable[[], nn.Module]
    outline: Callable[[], nn.Module] | None = None
    """Builds it without values."""
    is_given: bool = False
    """Whether it comes with its weights, and may take no more than one image at a time."""

    @classmethod
    def of(
        cls,
        network: Architecture,
        data: tuple[DataInfo, Images],
        threads: int,
        defense: Component | None = None,
        *,
        new_head: bool = False,
    ) -> Self:
        (info, images), wrapper = data, defense if defense and wraps(defense) else None
        is_foreign = isinstance(network, Component) and (network.is_users or network.name in LIBRARIES)
        return cls(
            f"{network.model_dump_json()} {wrapper} {info} {threads}",
            info,
            images,
            threads,
            lambda: defended(build_model(network, info, seed=0, new_head=new_head), wrapper),
            None if is_foreign else partial(_outline, network, info),
        )

    def first(self, count: int) -> Images:
        """Returns so many images. They repeat if the data has fewer."""
        return self.images.subset(torch.arange(count) % len(self.images))


class Effort(NamedTuple):
    """What one image asks of a network, in forward passes."""

    computed: float
    """Going back costs one more for the images, and another for the weights."""
    kept: int
    """How many are in memory at once, for the loss's backward pass."""


@dataclass(frozen=True)
class Passes:
    """Gradient passes in eval mode, as attacks and checks make them. A forward pass alone counts 0.4."""

    network: Workload
    images: float
    batch_size: int
    precision: str = "fp32"
    parts: int | None = None
    """How many such batches make up one of a training that may cut its batches."""
    trains: ClassVar[bool] = False

    @classmethod
    def over(cls, network: Workload, images: int, passes: float, batch_size: int | None = None) -> "Passes":
        return cls(network, images * passes, max(1, min(images, batch_size or _USUAL_BATCH)))

    @property
    def name(self) -> str:
        """Work of one name differs only in its number of images and in its batch size."""
        return "passes"

    def times(self, factor: float) -> Self:
        return replace(self, images=factor * self.images)

    def effort(self) -> Effort:
        return Effort(2, 0)

    def perform(
        self, model: nn.Module, size: int, batches: int, device: torch.device, after_each: Callable[[], None]
    ) -> None:
        """Does this work on a few batches of `size` images."""
        x = self.network.first(size).batch(torch.arange(size), device).requires_grad_()
        with as_classifier(model, x[:2].detach(), self.network.info.classes, (size,), size) as classifier:
            for _ in range(batches):
                if (scores := classifier(x)).requires_grad:
                    torch.autograd.grad(scores.logsumexp(1).sum(), x, allow_unused=True)
                after_each()


@dataclass(frozen=True, kw_only=True)
class Steps(Passes):
    """Training steps. The batch size is that of one micro-batch."""

    trains: ClassVar[bool] = True
    defense: Component
    threat: ThreatModel
    settings: LoopSettings

    @property
    def name(self) -> str:
        settings = self.settings.model_dump(include={"optimizer", "precision", "awp", "awp_from", "average"})
        return f"{self.defense.name} {self.defense.version} {_rough(self.defense.options)} {_rough(settings)}"

    def effort(self) -> Effort:
        """Counts the passes by running the defense on a model that costs nothing."""
        outputs, ids, plugin = [], torch.arange(2), create("defenses", self.defense)
        model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
        model.register_forward_hook(lambda *call: outputs.append(call[-1].grad_fn))
        introduce(plugin, 2, 10, (1, 8, 8))
        loss = plugin(model, torch.zeros(2, 1, 8, 8), ids, self.threat, ImageGenerator(0, ids))
        kept = len(set(graph_nodes(loss)).intersection(outputs))
        attack = 2 * (len(outputs) - kept) - outputs.count(None)
        # Intervals run the network on middles and on radii, and not through its own forward method.
        kept = max(1, kept + _PASSES_OF_INTERVALS * isinstance(plugin, IBP))
        repeated = attack * (self.settings.awp_from is None) + 3 * kept if self.settings.awp else 0
        return Effort(attack + 3 * kept + repeated, kept)

    def perform(
        self, model: nn.Module, size: int, batches: int, device: torch.device, after_each: Callable[[], None]
    ) -> None:
        images, classes = self.network.first(size * batches), self.network.info.classes
        short = {"batch_size": size, "epoch_images": None, "compile": False}
        settings, model = self.settings.model_copy(update=short), model.to(device)
        view = find_view(model, images, self.threat, classes, may_mask=False)
        options: dict[str, Any] = {"epochs": 1, "seed": 0, "device": device, "classes": classes, "view": view}
        trainer = Trainer(model, Examples.of(images), self.defense, self.threat, settings, **options)
        averages = isinstance(settings, TrainSettings) and settings.average and WeightAverage(model, settings)

        def after_step() -> None:
            if averages:
                averages.update()
            after_each()

        trainer.after_step = after_step
        with suppress(DivergedError):
            trainer.run_epoch(0)


def steps_of(
    network: Workload, defense: Component, threat: ThreatModel, settings: LoopSettings, epochs: int, pool: int
) -> list[Passes]:
    """Returns the steps of so many epochs over `pool` images. Those before AWP begins are cheaper."""
    images, start = settings.images_per_epoch(pool), settings.awp_from or 0
    parts = settings.batch_parts if isinstance(settings, TrainSettings) else None
    size = max(2, min(images, settings.batch_size) // (parts or 1))
    steps = partial(Steps, network, batch_size=size, precision=settings.precision, parts=parts)
    phases = (
        (start, settings.model_copy(update={"awp": 0.0})),
        (1 - start, settings.model_copy(update={"awp_from": 0.0}) if start else settings),
    )
    return [
        steps(images=part * epochs * images, defense=defense, threat=threat, settings=keys)
        for part, keys in phases
        if part
    ]


def training_of(
    network: Workload, defense: Component, threat: ThreatModel, settings: TrainSettings, available: int
) -> list[Passes]:
    """Returns the steps and the checks of a training that has `available` images, the held-out ones too."""
    held_out = settings.held_out_images(available)
    pool = available if settings.balance else available - held_out
    steps = steps_of(network, defense, threat, settings, settings.epochs, pool)
    plugin, images = create("defenses", defense), settings.images_per_epoch(pool)
    checks = checking_passes(settings, plugin, threat, held_out, images)
    return [*steps, *(Passes.over(network, *check, steps[0].batch_size) for check in checks if all(check))]


def passes_of(attack: Component) -> float:
    return getattr(create("attacks", attack), "passes", _UNKNOWN_ATTACK_PASSES)


def _outline(network: Architecture, info: DataInfo) -> nn.Module:
    with torch.device("meta"):
        return unchecked_network(network, info)


def _rough(options: Mapping[str, Any]) -> dict[str, Any]:
    """Step sizes and weights change no cost unless they are 0, so a sweep over them is timed once."""
    return {key: bool(value) if isinstance(value, float) else value for key, value in options.items()}
