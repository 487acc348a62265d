"""Judging one network on held-out training images, after a training of its own or with none."""

from typing import Literal

import torch
from torch import nn

from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.bounds.rule import NoBoundsError
from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import DivergedError
from robustbench_nas.core.genotype import GenotypeNetwork
from robustbench_nas.core.results import TrialResult
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import Frozen, derive_seed
from robustbench_nas.core.warning_codes import Code
from robustbench_nas.data.images import Images
from robustbench_nas.models.building import build_model
from robustbench_nas.models.defended import with_wrapper
from robustbench_nas.plugins.components import create
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.runtime.self_check import proven
from robustbench_nas.searching.scorers.protocol import checked_score
from robustbench_nas.stages.context import Computed, Context
from robustbench_nas.stages.inputs import open_data, trust_parts
from robustbench_nas.stages.specs import (
    Planned,
    Stage,
)
from robustbench_nas.stages.training_files import open_examples
from robustbench_nas.stages.work import Passes, Workload, training_of
from robustbench_nas.training.loop.batches import first_images
from robustbench_nas.training.loop.examples import Examples
from robustbench_nas.training.loop.final import train
from robustbench_nas.training.settings import TrainSettings
from robustbench_nas.training.step.view import find_view
from robustbench_nas.training.validation.smoothed import held_out_check


class TrialTraining(Frozen):
    defense: Component
    settings: TrainSettings
    check_steps: int
    scorer: Component | None = None
    """One that scores the trained network itself."""


class TrialSpec(Stage):
    """One network, judged on held-out training images."""

    kind: Literal["trial"] = "trial"
    version: int = 2
    network: GenotypeNetwork
    ops: tuple[Component, ...]
    space: Component | None
    judge: TrialTraining | Component
    """A training from scratch, or a scorer that needs none."""
    threat: ThreatModel
    held_out: int
    split_seed: int
    seed: int

    def run(self, context: Context) -> Computed:
        """Its pace is the time that the training took without the judging."""
        info, examples = open_examples(self.data, context.data_dir)
        rest, held = examples.hold_out(self.held_out, self.split_seed)
        model = build_model(self.network, info, seed=derive_seed(self.seed, "weights"))
        if isinstance(self.judge, TrialTraining):
            # This check of the device is for the judging. The training makes its own.
            with proven(model.to(context.device).eval(), first_images(held), context.device):
                return _trained(model, self, self.judge, rest, held, info.classes, context)
        with proven(model.to(context.device), first_images(held), context.device, training=True):
            seen = find_view(model, held, self.threat, info.classes, may_mask=False).of(model)
            context.checkpoints.leave_out_warm_up()
            return Computed(TrialResult(score=_score(self.judge, seen, held, self, context.device)))

    def cost(self, planned: Planned) -> list[Passes]:
        data, judge = open_data(self.data, planned.data_dir), self.judge
        if not isinstance(judge, TrialTraining):
            return [Passes.over(Workload.of(self.network, data, self.threads), self.held_out, 1)]
        network, settings = Workload.of(self.network, data, self.threads, judge.defense), judge.settings
        work = training_of(network, judge.defense, self.threat, settings, len(data[1]) - self.held_out)
        judging = Passes.over(network, self.held_out, judge.check_steps + 0.8, settings.batch_size)
        # A training that holds no images out has no checks here.
        return [*(one for one in work if one.trains or settings.held_out != 0), judging]

    def trust(self) -> None:
        trust_parts(self.space, self.network.ops, self.ops)


def _score(scorer: Component, model: nn.Module, held: Images, spec: TrialSpec, device: torch.device) -> float:
    rows = torch.arange(len(held))
    x, y = held.batch(rows, device), held.labels.to(device)
    generator = ImageGenerator(spec.seed, rows.to(device))
    with seeded_globals(spec.seed, device):
        return checked_score(create("scorers", scorer)(model, x, y, spec.threat, generator), scorer.name)


def _trained(
    network: nn.Module,
    spec: TrialSpec,
    training: TrialTraining,
    rest: Examples,
    held: Images,
    classes: int,
    context: Context,
) -> Computed:
    """A divergence is a verdict on the network, and must not end its search."""
    device = context.device
    model, wrapper = with_wrapper(network, training.defense, seed=spec.seed)
    model.to(device)
    may_mask = any(plugin and plugin.is_users for plugin in (spec.space, *spec.ops))
    view = find_view(model, rest.images, spec.threat, classes, may_mask=may_mask)
    try:
        trained = train(
            model,
            rest,
            training.defense,
            spec.threat,
            training.settings,
            seed=derive_seed(spec.seed, "train"),
            device=device,
            checkpoints=context.checkpoints,
            progress=context.progress,
            classes=classes,
            view=view,
            wrapper=wrapper,
            last_check=training.settings.held_out != 0,
        )
        seconds, batch_size = context.checkpoints.seconds(), training.settings.batch_size
        check = held_out_check(
            held,
            trained.threat,
            batch_size=batch_size,
            seed=spec.split_seed,
            device=device,
            balanced=training.settings.balance,
        )
        measures = check.measures(view.of(model), pgd_steps=training.check_steps)
    except DivergedError:
        return Computed(TrialResult())
    except NoBoundsError as error:
        return Computed(TrialResult(warnings=(Code.NO_BOUNDS(str(error)),)))
    score = _score(training.scorer, view.of(model).eval(), held, spec, device) if training.scorer else None
    return Computed(
        TrialResult(measures=measures, score=score, warnings=trained.result.warnings), pace=seconds
    )
