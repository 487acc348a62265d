"""Judging one network on held-out training images, after a training of its own or with none."""

import torch
from torch import nn

from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.bounds.rule import NoBoundsError
from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import DivergedError
from robustbench_nas.core.results import TrialResult
from robustbench_nas.core.values import derive_seed
from robustbench_nas.core.warning_codes import Code
from robustbench_nas.data.images import Images
from robustbench_nas.models.building import build_model
from robustbench_nas.models.defended import with_wrapper
from robustbench_nas.plugins.components import create
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.runtime.self_check import proven
from robustbench_nas.searching.scorers.protocol import checked_score
from robustbench_nas.stages.evaluating import Context
from robustbench_nas.stages.specs import TrialSpec, TrialTraining
from robustbench_nas.stages.training_files import open_examples
from robustbench_nas.training.loop.batches import first_images
from robustbench_nas.training.loop.examples import Examples
from robustbench_nas.training.loop.final import train
from robustbench_nas.training.step.view import find_view
from robustbench_nas.training.validation.smoothed import held_out_check


def trial_stage(spec: TrialSpec, context: Context) -> tuple[TrialResult, float | None]:
    """The result, and the seconds that its training took without the judging."""
    info, examples = open_examples(spec.data, context.data_dir)
    rest, held = examples.hold_out(spec.held_out, spec.split_seed)
    model = build_model(spec.network, info, seed=derive_seed(spec.seed, "weights"))
    if isinstance(spec.judge, TrialTraining):
        # This check is for the judging, and comes before the clock starts. The training makes its own.
        with proven(model.to(context.device).eval(), first_images(held), context.device):
            return _trained(model, spec, spec.judge, rest, held, info.classes, context)
    with proven(model.to(context.device), first_images(held), context.device, training=True):
        seen = find_view(model, held, spec.threat, info.classes, may_mask=False).of(model)
        context.checkpoints.leave_out_warm_up()
        return TrialResult(score=_score(spec.judge, seen, held, spec, context.device)), None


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
) -> tuple[TrialResult, float | None]:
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
        return TrialResult(), None
    except NoBoundsError as error:
        return TrialResult(warnings=(Code.NO_BOUNDS(str(error)),)), None
    score = _score(training.scorer, view.of(model).eval(), held, spec, device) if training.scorer else None
    return TrialResult(measures=measures, score=score, warnings=trained.result.warnings), seconds
