"""The training stage: a rehearsal of its ending, the training, and the files of its model."""

import logging
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import nn

from robustbench_nas.core.component import Component
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import DivergedError, InputError, UselessModelError
from robustbench_nas.core.genotype import GenotypeNetwork
from robustbench_nas.core.results import ModelResult
from robustbench_nas.core.values import derive_seed
from robustbench_nas.data.datasets import any_test_images, data_folder, open_dataset
from robustbench_nas.data.images import Images
from robustbench_nas.data.reading.extra_images import ExtraImages
from robustbench_nas.data.splits import in_turns
from robustbench_nas.defenses.protocol import is_adversarial
from robustbench_nas.models.borrowing import plain_checkpoints
from robustbench_nas.models.building import Architecture
from robustbench_nas.models.defended import with_wrapper, wraps
from robustbench_nas.models.genotype_networks import within_cap
from robustbench_nas.models.io.files import read_header, save_model
from robustbench_nas.models.io.restoring import check_restores, restore
from robustbench_nas.plugins.components import create
from robustbench_nas.runtime.devices import free_memory, pick_device, selected
from robustbench_nas.runtime.memory import freed_memory_kept, is_out_of_memory
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.runtime.self_check import collected_self_checks
from robustbench_nas.runtime.team import Team, current_team
from robustbench_nas.stages.epochs import epoch_file
from robustbench_nas.stages.inputs import architecture_of, open_data, read_spec, trust_all
from robustbench_nas.stages.judging import Context
from robustbench_nas.stages.specs import Intake, SearchedNetwork, SearchSpec, TrainSpec
from robustbench_nas.stages.starting import starting_model
from robustbench_nas.stages.training_files import open_extra_images
from robustbench_nas.store.run_folder import RunFolder
from robustbench_nas.store.stage_folder import StageFolder
from robustbench_nas.training.checkpoints import Checkpoints
from robustbench_nas.training.final import FinalTraining, Trained, prepared
from robustbench_nas.training.parts import Sharing
from robustbench_nas.training.settings import TrainSettings
from robustbench_nas.training.view import View, find_view, for_defense

WHERE_IT_IS = " Its weights are in "
_WORTH_A_REHEARSAL = 10  # A training of no more steps than this comes to its ending as soon.
Found = TypeVar("Found")
log = logging.getLogger("robustbench_nas")


def train_stage(spec: TrainSpec, context: Context) -> tuple[ModelResult, float | None]:
    """The result, and the seconds of an epoch."""
    settings, (_, images), team = spec.settings, open_data(spec.data, context.data_dir), current_team()
    work = _Work(spec, context, _extra_images(spec, context))
    steps = settings.epochs * settings.images_per_epoch(len(images)) / settings.batch_size
    if team.size > 1:
        trained = work.lead(images, team)
    else:
        sharing = Sharing()
        if steps > _WORTH_A_REHEARSAL and not context.checkpoints.path.exists():
            sharing = work.rehearsed(images, sharing)
        _, trained = _within_memory(partial(work.train, images), sharing, settings, context.device)
    if trained.failure:
        raise UselessModelError(f"{trained.failure}{WHERE_IT_IS}{context.folder.model_file}.")
    return trained.result, trained.seconds_per_epoch


def follow(team: Team, gpu: str, begin: Callable[[StageFolder], None]) -> None:
    """Take part in each training of the team's leader, on `gpu` if the leader has one."""
    while order := team.hear():
        spec, run = TrainSpec.model_validate_json(order["spec"]), RunFolder(Path(order["root"]))
        trust_all(run, spec)
        torch.set_num_threads(spec.threads)
        device, folder = pick_device(gpu if order["has_gpu"] else "cpu"), run.stage(order["stage"])
        begin(folder)
        data_dir = Path(order["data_dir"])
        context = Context(run, folder, device, data_dir, Checkpoints(folder.checkpoint_file), lambda _: None)
        work, (_, images) = _Work(spec, context, _extra_images(spec, context)), open_data(spec.data, data_dir)
        if rehearsal := team.hear():
            with (
                selected(device),
                plain_checkpoints(),
                freed_memory_kept(device),
                work.prepared(images, Sharing(team.size, rehearsal["finer"], team)) as training,
            ):
                training.follow()


def _within_memory(
    work: Callable[[Sharing], Found], sharing: Sharing, settings: TrainSettings, device: torch.device
) -> tuple[Sharing, Found]:
    """`work`, started again on parts of half the size for as long as it runs out of memory."""
    while True:
        try:
            return sharing, work(sharing)
        except Exception as error:
            smallest = settings.batch_size // sharing.parts(settings.batch_parts, is_fixed=False) < 4
            if smallest or not is_out_of_memory(error):
                raise
        free_memory(device)
        sharing = replace(sharing, finer=2 * sharing.finer)
        log.warning("The memory ran out. Going on with parts of half the size.")


def _extra_images(spec: TrainSpec, context: Context) -> ExtraImages | None:
    """Planning reads none of them, so those that are test images are left out here."""
    if spec.extra_images is None:
        return None
    dataset = open_dataset(spec.data.dataset, context.data_dir)
    images, test = open_extra_images(spec.extra_images, dataset.info), any_test_images(dataset)
    if test is not None:
        images.leave_out(test)
    return images


@dataclass(frozen=True)
class _Work:
    spec: TrainSpec
    context: Context
    extra_images: ExtraImages | None

    def rehearsed(self, images: Images, sharing: Sharing) -> Sharing:
        """`sharing`, with parts that a rehearsal has found to fit in memory."""
        rehearse = partial(self._rehearse, images)
        sharing, _ = _within_memory(rehearse, sharing, self.spec.settings, self.context.device)
        log.info("The training begins.")
        return sharing

    def _rehearse(self, images: Images, sharing: Sharing) -> None:
        """One step, the check, saving and loading, on another copy. What would fail after hours fails now."""
        log.info("Rehearsing one step and the ending.")
        settings = self.spec.settings
        held_out = min(2, settings.held_out_images(len(images)))
        few = images.subset(in_turns(images.labels)[: settings.batch_size + held_out])
        short = {"epochs": 1, "held_out": held_out, "check_steps": 1, "check": "quick", "awp_from": None}
        settings = settings.model_copy(update=short | {"compile": False, "tensorboard": False})
        with (
            tempfile.TemporaryDirectory(prefix="rbnas-") as name,
            collected_self_checks(),
            suppress(DivergedError),
        ):
            folder = StageFolder(Path(name))
            checkpoints = Checkpoints(folder.checkpoint_file)
            context = replace(self.context, folder=folder, checkpoints=checkpoints, progress=lambda _: None)
            spec = self.spec.model_copy(update={"settings": settings})
            _Work(spec, context, self.extra_images).train(few, sharing, last_check=False)

    def lead(self, images: Images, team: Team) -> Trained:
        """The others read their data during the rehearsal."""
        context = self.context
        team.tell(
            {
                "spec": self.spec.model_dump_json(),
                "stage": context.folder.path.name,
                "root": str(context.run.root.absolute()),
                "data_dir": str(data_folder(context.data_dir)),
                "has_gpu": context.device.type == "cuda",
            }
        )
        try:
            sharing = self.rehearsed(images, Sharing(team.size))
            team.tell({"finer": sharing.finer})
            return self.train(images, replace(sharing, team=team))
        finally:
            team.tell(None)

    def train(self, images: Images, sharing: Sharing, last_check: bool = True) -> Trained:
        with self.prepared(images, sharing) as training:
            trained = training.lead(self.context.checkpoints, self.context.progress, last_check)
        self._save(training.trainer.model, trained, images)
        return trained

    def prepared(self, images: Images, sharing: Sharing) -> AbstractContextManager[FinalTraining]:
        spec, context, intake = self.spec, self.context, self.spec.intake or Intake()
        weights_seed = derive_seed(spec.seed, "weights")
        start = starting_model(self._architecture, self._info, spec.start_from, intake, weights_seed)
        model, wrapper = with_wrapper(start.model, spec.defense, seed=spec.seed)
        model.to(context.device)
        return prepared(
            model,
            images,
            spec.defense,
            spec.threat,
            spec.settings,
            seed=training_seed(spec),
            device=context.device,
            classes=self._info.classes,
            extra_images=self.extra_images,
            view=_view(model, images, self._info.classes, spec, context),
            keeps_scales=intake.keeps_scales,
            wrapper=wrapper,
            sharing=sharing,
        )

    @property
    def _info(self) -> DataInfo:
        return open_data(self.spec.data, self.context.data_dir)[0]

    @cached_property
    def _architecture(self) -> Architecture:
        architecture = architecture_of(self.context.run, self.spec.network)
        return (
            within_cap(architecture, self._info)
            if isinstance(architecture, GenotypeNetwork)
            else architecture
        )

    def _save(self, model: nn.Module, trained: Trained, images: Images) -> None:
        spec, folder, result, weights = self.spec, self.context.folder, trained.result, trained.weights
        new_head = (spec.intake or Intake()).new_head
        # The kept epoch is saved last, so that the model ends with its weights.
        for number in sorted(weights, key=lambda number: number == result.kept_epoch):
            model.train().load_state_dict(weights[number]["model"])
            attacker = weights[number]["attacker"]
            # A file that does not name the defense opens even where its plugin is not installed.
            needed = spec.defense if attacker or wraps(spec.defense) else None
            file = epoch_file(folder, result, "best" if number == result.best_epoch else "last")
            save_model(file, model, self._architecture, self._info, needed, attacker, new_head=new_head)
        header = read_header(folder.model_file)
        assert header is not None
        restored = restore(folder.model_file, header, self._architecture)
        check_restores(model.cpu(), restored, images.batch(torch.arange(2), "cpu"))


def training_seed(spec: TrainSpec) -> int:
    return derive_seed(spec.seed, "train")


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
