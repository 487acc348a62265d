"""The training stage: a dry run of its ending, the training, and the files of its model."""

import logging
import math
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import nn

from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import DivergedError, InputError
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
from robustbench_nas.runtime.memory import is_out_of_memory
from robustbench_nas.runtime.process_group import ProcessGroup, current_group
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.runtime.self_check import collected_self_checks
from robustbench_nas.stages.epochs import epoch_file
from robustbench_nas.stages.evaluating import Context
from robustbench_nas.stages.inputs import architecture_of, read_spec, trust_all
from robustbench_nas.stages.specs import FineTuning, SearchedNetwork, SearchSpec, TrainSpec
from robustbench_nas.stages.starting import starting_model
from robustbench_nas.stages.training_files import open_examples, open_extra_images
from robustbench_nas.store.run_folder import RunFolder
from robustbench_nas.store.stage_folder import StageFolder
from robustbench_nas.training.loop.checkpoints import Checkpoints
from robustbench_nas.training.loop.examples import Examples
from robustbench_nas.training.loop.final import Trained, train
from robustbench_nas.training.settings import TrainSettings
from robustbench_nas.training.step.view import View, find_view, for_defense

_WORTH_A_DRY_RUN = 10  # A training of no more steps than this comes to its ending as soon.
Found = TypeVar("Found")
log = logging.getLogger("robustbench_nas")


def train_stage(spec: TrainSpec, context: Context) -> tuple[ModelResult, float | None]:
    """The result, and the seconds of an epoch."""
    group = current_group()
    if group.size > 1:
        job = {
            "spec": spec.model_dump_json(),
            "stage": context.folder.path.name,
            "root": str(context.run.root.absolute()),
            "data_dir": str(data_folder(context.data_dir)),
            "made_from": context.checkpoints.made_from,
            "has_gpu": context.device.type == "cuda",
        }
        group.next_job(job)
    trained = _Work(spec, context, group).run()
    return trained.result, trained.seconds_per_epoch


def join_trainings(group: ProcessGroup, gpu: str, begin: Callable[[StageFolder], None]) -> None:
    """Run each training that rank 0 announces, on `gpu` if that has one."""
    while job := group.next_job():
        spec, run = TrainSpec.model_validate_json(job["spec"]), RunFolder(Path(job["root"]))
        trust_all(run, spec)
        torch.set_num_threads(spec.threads)
        device, folder = pick_device(gpu if job["has_gpu"] else "cpu"), run.stage(job["stage"])
        begin(folder)
        checkpoints = Checkpoints(folder.checkpoint_file, made_from=job["made_from"])
        context = Context(run, folder, device, Path(job["data_dir"]), checkpoints, lambda _: None)
        with selected(device), plain_checkpoints(), suppress(DivergedError):
            _Work(spec, context, group).run()


def _extra_images(spec: TrainSpec, context: Context) -> ExtraImages | None:
    """Planning reads none of them, so those that are test images are left out here."""
    if spec.extra_images is None:
        return None
    dataset = open_dataset(spec.data.dataset, context.data_dir)
    images, test = open_extra_images(spec.extra_images, dataset.info), any_test_images(dataset)
    if test is not None:
        images.leave_out(test)
    return images


class _Work:
    """Every process of the group runs it, and the first saves."""

    def __init__(self, spec: TrainSpec, context: Context, group: ProcessGroup) -> None:
        self.spec, self.context, self.group = spec, context, group
        self._finer = 1
        """Into how many pieces each micro-batch is cut again, for want of memory."""

    def run(self) -> Trained:
        self.group.is_broken = True  # It stays so after an error that may have come to this process alone.
        try:
            trained = self._run()
        except DivergedError:
            self.group.is_broken = False
            raise
        self.group.is_broken = False
        return trained

    def _run(self) -> Trained:
        spec, context, group = self.spec, self.context, self.group
        self._info, examples = open_examples(spec.data, context.data_dir)
        self._extra_images = _extra_images(spec, context)
        steps = (
            spec.settings.epochs
            * spec.settings.images_per_epoch(len(examples.ids))
            / spec.settings.batch_size
        )
        work = partial(self._train, examples, spec.settings, context, group)
        if group.size > 1 or (steps > _WORTH_A_DRY_RUN and not context.checkpoints.path.exists()):
            self._within_memory(partial(self._dry_run, examples))
            self._finer = group.largest(self._finer)
            log.info("The training begins.")
        return work() if group.size > 1 else self._within_memory(work)

    def _within_memory(self, work: Callable[[], Found]) -> Found:
        """Run `work` again on micro-batches of half the size, for as long as it runs out of memory."""
        settings = self.spec.settings
        while True:
            try:
                return work()
            except Exception as error:
                parts = self._finer * max(settings.batch_parts, self.group.size)
                if settings.batch_size // parts < 4 or not is_out_of_memory(error):
                    raise
            free_memory(self.context.device)
            self._finer *= 2
            log.warning("The memory ran out. Going on with micro-batches of half the size.")

    def _dry_run(self, examples: Examples) -> None:
        """One step, the check, saving and loading, on another copy. What would fail after hours fails now."""
        log.info("Trying one step and the ending.")
        settings, processes = self.spec.settings, self.group.size
        held_out, size = (
            min(2, settings.held_out_images(len(examples.ids))),
            max(2, settings.batch_size // processes),
        )
        few = examples.subset(in_turns(examples.images.labels)[: size + held_out])
        short = {
            "epochs": 1,
            "epoch_images": size,
            "batch_size": size,
            "held_out": held_out,
            "awp_from": None,
        }
        plain = {"check_steps": 1, "check": "quick", "compile": False, "tensorboard": False}
        parts = {"batch_parts": math.ceil(settings.batch_parts / processes)}
        with (
            tempfile.TemporaryDirectory(prefix="rbnas-") as name,
            collected_self_checks(),
            suppress(DivergedError),
        ):
            folder = StageFolder(Path(name))
            checkpoints = Checkpoints(folder.checkpoint_file)
            context = replace(self.context, folder=folder, checkpoints=checkpoints, progress=lambda _: None)
            self._train(
                few,
                settings.model_copy(update=short | plain | parts),
                context,
                ProcessGroup(),
                last_check=False,
            )

    def _train(
        self,
        examples: Examples,
        settings: TrainSettings,
        context: Context,
        group: ProcessGroup,
        last_check: bool = True,
    ) -> Trained:
        spec, fine_tuning = self.spec, self.spec.fine_tuning or FineTuning()
        weights_seed = derive_seed(spec.seed, "weights")
        start = starting_model(self._architecture, self._info, spec.start_from, fine_tuning, weights_seed)
        model, wrapper = with_wrapper(start.model, spec.defense, seed=spec.seed)
        model.to(context.device)
        trained = train(
            model,
            examples,
            spec.defense,
            spec.threat,
            settings,
            seed=training_seed(spec),
            checkpoints=context.checkpoints,
            progress=context.progress,
            finer=self._finer,
            keeps_defense=spec.keeps_defense,
            last_check=last_check,
            device=context.device,
            classes=self._info.classes,
            extra_images=self._extra_images,
            view=_view(model, examples, self._info.classes, spec, context),
            keeps_scales=fine_tuning.keeps_scales,
            wrapper=wrapper,
            group=group,
        )
        if group.rank == 0:
            self._save(model, trained, examples.images, context.folder)
        return trained

    @cached_property
    def _architecture(self) -> Architecture:
        architecture = architecture_of(self.context.run, self.spec.network)
        return (
            within_cap(architecture, self._info)
            if isinstance(architecture, GenotypeNetwork)
            else architecture
        )

    def _save(self, model: nn.Module, trained: Trained, images: Images, folder: StageFolder) -> None:
        spec, result, weights = self.spec, trained.result, trained.weights
        new_head = (spec.fine_tuning or FineTuning()).new_head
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


def _view(model: nn.Module, examples: Examples, classes: int, spec: TrainSpec, context: Context) -> View:
    """Only a user's code can mask the logits or the gradients."""
    maker = read_spec(context.run, spec.network.search) if isinstance(spec.network, SearchedNetwork) else spec
    assert isinstance(maker, SearchSpec | TrainSpec)
    parts = (spec.network, maker.space, *maker.ops, spec.defense if wraps(spec.defense) else None)
    may_mask = any(isinstance(part, Component) and part.is_users for part in parts)
    view = find_view(model, examples.images, spec.threat, classes, may_mask=may_mask)
    with seeded_globals(0):
        defense = create("defenses", spec.defense)
    if spec.defense.is_users:
        return for_defense(view, model, defense, examples, spec.threat)
    if not view.has_gradient and is_adversarial(defense):
        raise InputError(
            f"The network gives no gradient with respect to its images, so the attack of {spec.defense.name} "
            "would only add noise. Make it differentiable, or train it with the defense standard."
        )
    return view
