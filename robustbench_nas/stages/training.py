"""The training stage: a rehearsal of its ending, the training, and the files of its model."""

import logging
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import DivergedError, InputError, UselessModelError
from robustbench_nas.core.genotype import GenotypeNetwork
from robustbench_nas.core.results import ModelResult
from robustbench_nas.core.values import derive_seed
from robustbench_nas.data.datasets import any_test_images, open_dataset
from robustbench_nas.data.images import Images
from robustbench_nas.data.reading.extra_images import ExtraImages
from robustbench_nas.data.splits import in_turns
from robustbench_nas.defenses.protocol import is_adversarial
from robustbench_nas.models.defended import with_wrapper, wraps
from robustbench_nas.models.genotype_networks import within_cap
from robustbench_nas.models.io.files import read_header, save_model
from robustbench_nas.models.io.restoring import check_restores, restore
from robustbench_nas.plugins.components import create
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.runtime.self_check import collected_self_checks
from robustbench_nas.stages.epochs import epoch_file
from robustbench_nas.stages.inputs import architecture_of, open_data, read_spec
from robustbench_nas.stages.judging import Context
from robustbench_nas.stages.specs import Intake, SearchedNetwork, SearchSpec, TrainSpec
from robustbench_nas.stages.starting import starting_model
from robustbench_nas.stages.training_files import open_extra_images
from robustbench_nas.store.stage_folder import StageFolder
from robustbench_nas.training.checkpoints import Checkpoints
from robustbench_nas.training.final import Trained, train
from robustbench_nas.training.settings import TrainSettings
from robustbench_nas.training.view import View, find_view, for_defense

WHERE_IT_IS = " Its weights are in "
_WORTH_A_REHEARSAL = 10  # A training of no more steps than this comes to its ending as soon.
log = logging.getLogger("robustbench_nas")


def train_stage(spec: TrainSpec, context: Context) -> tuple[ModelResult, float | None]:
    """The result, and the seconds of an epoch."""
    settings, (_, images) = spec.settings, open_data(spec.data, context.data_dir)
    extra_images = _extra_images(spec, context)
    steps = settings.epochs * settings.images_per_epoch(len(images)) / settings.batch_size
    if steps > _WORTH_A_REHEARSAL and not context.checkpoints.path.exists():
        _rehearse(spec, context, images, extra_images)
        log.info("The training begins.")
    trained = _train(
        spec, context, images, extra_images, settings, context.folder, context.checkpoints, context.progress
    )
    if trained.failure:
        raise UselessModelError(f"{trained.failure}{WHERE_IT_IS}{context.folder.model_file}.")
    return trained.result, trained.seconds_per_epoch


def _extra_images(spec: TrainSpec, context: Context) -> ExtraImages | None:
    """Planning reads none of them, so those that are test images are left out here."""
    if spec.extra_images is None:
        return None
    dataset = open_dataset(spec.data.dataset, context.data_dir)
    images, test = open_extra_images(spec.extra_images, dataset.info), any_test_images(dataset)
    if test is not None:
        images.leave_out(test)
    return images


def _rehearse(spec: TrainSpec, context: Context, images: Images, extra_images: ExtraImages | None) -> None:
    """One step, the check, saving and loading, on another copy. What would fail after hours fails now."""
    log.info("Rehearsing one step and the ending.")
    held_out = min(2, spec.settings.held_out_images(len(images)))
    few = images.subset(in_turns(images.labels)[: spec.settings.batch_size + held_out])
    short = {"epochs": 1, "held_out": held_out, "check_steps": 1, "check": "quick", "awp_from": None}
    settings = spec.settings.model_copy(update=short | {"compile": False, "tensorboard": False})
    with (
        tempfile.TemporaryDirectory(prefix="rbnas-") as name,
        collected_self_checks(),
        suppress(DivergedError),
    ):
        folder = StageFolder(Path(name))
        _train(
            spec,
            context,
            few,
            extra_images,
            settings,
            folder,
            Checkpoints(folder.checkpoint_file),
            lambda _: None,
            is_real=False,
        )


def _train(
    spec: TrainSpec,
    context: Context,
    images: Images,
    extra_images: ExtraImages | None,
    settings: TrainSettings,
    folder: StageFolder,
    checkpoints: Checkpoints,
    progress: Callable[[float], None],
    is_real: bool = True,
) -> Trained:
    (info, _), intake = open_data(spec.data, context.data_dir), spec.intake or Intake()
    architecture = architecture_of(context.run, spec.network)
    if isinstance(architecture, GenotypeNetwork):
        architecture = within_cap(architecture, info)
    start = starting_model(architecture, info, spec.start_from, intake, derive_seed(spec.seed, "weights"))
    model, wrapper = with_wrapper(start.model, spec.defense, seed=spec.seed)
    model.to(context.device)
    trained = train(
        model,
        images,
        spec.defense,
        spec.threat,
        settings,
        seed=derive_seed(spec.seed, "train"),
        device=context.device,
        checkpoints=checkpoints,
        progress=progress,
        classes=info.classes,
        extra_images=extra_images,
        view=_view(model, images, info.classes, spec, context),
        keeps_scales=intake.keeps_scales,
        wrapper=wrapper,
        last_check=is_real,
    )
    result, weights = trained.result, trained.weights
    # The kept epoch is saved last, so that the model ends with its weights.
    for number in sorted(weights, key=lambda number: number == result.kept_epoch):
        model.train().load_state_dict(weights[number]["model"])
        attacker = weights[number]["attacker"]
        # A file that does not name the defense opens even where its plugin is not installed.
        needed = spec.defense if attacker or wraps(spec.defense) else None
        file = epoch_file(folder, result, "best" if number == result.best_epoch else "last")
        save_model(file, model, architecture, info, needed, attacker, new_head=intake.new_head)
    header = read_header(folder.model_file)
    assert header is not None
    check_restores(
        model.cpu(), restore(folder.model_file, header, architecture), images.batch(torch.arange(2), "cpu")
    )
    return trained


def _view(model: nn.Module, images: Images, classes: int, spec: TrainSpec, context: Context) -> View:
    """Only a user's code can mask the logits or the gradients."""
    maker = read_spec(context.run, spec.network.search) if isinstance(spec.network, SearchedNetwork) else spec
    assert isinstance(maker, SearchSpec | TrainSpec)
    parts = (spec.network, maker.space, *maker.ops, spec.defense if wraps(spec.defense) else None)
    may_mask = any(isinstance(part, Component) and part.is_users for part in parts)
    view = find_view(model, images, spec.threat, classes, may_mask=may_mask)
    with seeded_globals(0):
        defense = create("defenses", spec.defense)
    if spec.defense.is_users:
        return for_defense(view, model, defense, images, spec.threat)
    if not view.has_gradient and is_adversarial(defense):
        raise InputError(
            f"The network gives no gradient with respect to its images, so the attack of {spec.defense.name} "
            "would only add noise. Make it differentiable, or train it with the defense standard."
        )
    return view
