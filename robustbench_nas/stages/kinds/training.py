"""The training stage: a trial of its ending, the training, and the files of its model."""

import logging
import math
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeVar, cast

import torch
from torch import Tensor, nn

from robustbench_nas.core.component import Component, UsedFile
from robustbench_nas.core.errors import DivergedError, InputError
from robustbench_nas.core.genotype import GenotypeNetwork
from robustbench_nas.core.results import SearchResult
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import derive_seed
from robustbench_nas.data.datasets import any_test_images, data_folder, open_dataset
from robustbench_nas.data.reading.extra_images import ExtraImages
from robustbench_nas.defenses.protocol import is_adversarial
from robustbench_nas.models.borrowing import kept_as_it_is, plain_checkpoints
from robustbench_nas.models.building import Architecture
from robustbench_nas.models.cost import watched_multiply_adds
from robustbench_nas.models.defended import with_wrapper, wraps
from robustbench_nas.models.genotype_networks import within_cap
from robustbench_nas.models.io.files import Header, read_header, save_model
from robustbench_nas.models.io.restoring import check_restores, restore
from robustbench_nas.models.io.weights import load_weights
from robustbench_nas.plugins.components import create, trust
from robustbench_nas.runtime.devices import free_memory, pick_device, selected
from robustbench_nas.runtime.memory import is_out_of_memory
from robustbench_nas.runtime.process_group import ProcessGroup, current_group
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.stages.context import Computed, Context
from robustbench_nas.stages.inputs import open_data, trust_parts
from robustbench_nas.stages.kinds.epochs import TrainedStage, epoch_file
from robustbench_nas.stages.kinds.searching import SearchSpec
from robustbench_nas.stages.specs import (
    FineTuning,
    Planned,
    SearchedNetwork,
    read_spec,
    result_of,
    trust_with_parents,
)
from robustbench_nas.stages.starting import starting_model
from robustbench_nas.stages.training_files import open_examples, open_extra_images
from robustbench_nas.stages.work import Passes, Workload, steps_of, training_of
from robustbench_nas.store.run_folder import RunFolder
from robustbench_nas.store.stage_folder import StageFolder
from robustbench_nas.training.loop.checkpoints import Checkpoints
from robustbench_nas.training.loop.examples import Examples
from robustbench_nas.training.loop.final import Trained, train
from robustbench_nas.training.settings import TrainSettings
from robustbench_nas.training.step.view import View, find_view, for_defense

Found = TypeVar("Found")
log = logging.getLogger("robustbench_nas")


class TrainSpec(TrainedStage):
    kind: Literal["train"] = "train"
    version: int = 2
    network: SearchedNetwork | GenotypeNetwork | Component
    ops: tuple[Component, ...] = ()
    """The ops of a genotype file, so that a new version of one changes the key."""
    space: Component | None = None
    """Likewise its space."""
    defense: Component
    threat: ThreatModel
    settings: TrainSettings
    seed: int
    start_from: UsedFile | None = None
    extra_images: UsedFile | None = None
    fine_tuning: FineTuning | None = None
    keeps_defense: bool = False
    """Whether a training that goes back must leave its attack as it is, as in a grid."""

    @property
    def parents(self) -> tuple[str, ...]:
        return (self.network.search,) if isinstance(self.network, SearchedNetwork) else ()

    @property
    def loop_seed(self) -> int:
        return derive_seed(self.seed, "train")

    def run(self, context: Context) -> Computed:
        group = current_group()
        if group.size > 1:
            job = {
                "spec": self.model_dump_json(),
                "stage": context.folder.path.name,
                "root": str(context.run.root.absolute()),
                "data_dir": str(data_folder(context.data_dir)),
                "made_from": context.checkpoints.made_from,
                "has_gpu": context.device.type == "cuda",
            }
            group.next_job(job)
        trained = (work := _Work(self, context, group)).run()
        result = trained.result.model_copy(update={"multiply_adds": work.multiply_adds()})
        return Computed(result, context.folder.model_file, trained.seconds_per_epoch)

    def cost(self, planned: Planned) -> list[Passes]:
        network = self.workload(planned)
        return training_of(network, self.defense, self.threat, self.settings, len(network.images))

    def workload(self, planned: Planned) -> Workload:
        data, network = open_data(self.data, planned.data_dir), self.network
        self.trust()
        if isinstance(network, SearchedNetwork):
            network = cast(SearchSpec, planned.specs[network.search]).drawn(data[0], network.size)
        new_head = (self.fine_tuning or FineTuning()).new_head
        return Workload.of(network, data, self.threads, self.defense, new_head=new_head)

    def trust(self) -> None:
        trust("defenses", [self.defense.name], [self.defense])
        trust_parts(
            self.space, self.network.ops if isinstance(self.network, GenotypeNetwork) else (), self.ops
        )

    def refuse_to_start(self) -> None:
        if self.settings.extra_share and not self.extra_images:
            raise InputError(
                f"{self.settings.extra_share:.0%} of each batch is to be extra images, but no file is named. "
                "Set train.extra_images to their .npz, or set train.extra_share = 0 to train without them."
            )

    def restored(self, run: RunFolder, file: Path) -> nn.Module:
        if (header := read_header(file)) is None:
            raise InputError(f"{file} is damaged. Delete it, and run the command again.")
        # The file knows its own genotype, even if the search has since been run again on other hardware, and
        # the channels that a cap came to.
        network = self.network
        if isinstance(network, SearchedNetwork) or (
            isinstance(network, GenotypeNetwork) and network.size.max_multiply_adds
        ):
            network = header.architecture
        return restore(file, header, network)

    @property
    def is_users(self) -> bool:
        return any(isinstance(part, Component) and part.is_users for part in (self.network, self.defense))

    def keeps(self, epoch: str) -> bool:
        return epoch == self.settings.keep


def join_trainings(group: ProcessGroup, gpu: str, begin: Callable[[StageFolder], None]) -> None:
    """Run each training that rank 0 announces, on `gpu` if that has one."""
    while job := group.next_job():
        spec, run = TrainSpec.model_validate_json(job["spec"]), RunFolder(Path(job["root"]))
        trust_with_parents(run, spec)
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
        self._fine_tuning = spec.fine_tuning or FineTuning()
        self._restored: nn.Module | None = None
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

    def multiply_adds(self) -> int | None:
        assert self._restored is not None
        image = self._examples.images.batch(torch.arange(1), "cpu")
        return watched_multiply_adds(self._restored, image, self._info.classes)

    def _run(self) -> Trained:
        self._info, self._examples = open_examples(self.spec.data, self.context.data_dir)
        self._extra_images = _extra_images(self.spec, self.context)
        if self.group.size == 1:
            return self._within_memory(self._train)
        # A process cannot start again without the others, so they agree on the micro-batches first.
        self._within_memory(self._try_a_step)
        self._finer = self.group.largest(self._finer)
        return self._train()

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

    def _try_a_step(self) -> None:
        spec, device, processes = self.spec, self.context.device, self.group.size
        data, new_head = (self._info, self._examples.images), self._fine_tuning.new_head
        network = Workload.of(self._architecture, data, spec.threads, spec.defense, new_head=new_head)
        parts = self._finer * processes * math.ceil(spec.settings.batch_parts / processes)
        steps = steps_of(network, spec.defense, spec.threat, spec.settings, 1, len(network.images))[-1]
        size = max(2, math.ceil(spec.settings.batch_size / parts))
        with seeded_globals(0, device):
            # The optimiser's state takes its memory only after the first step.
            steps.perform(network.build(), size, 2, device, lambda: None)

    def _train(self) -> Trained:
        spec, context, examples, classes = self.spec, self.context, self._examples, self._info.classes
        weights_seed = derive_seed(spec.seed, "weights")
        start = starting_model(
            self._architecture, self._info, spec.start_from, self._fine_tuning, weights_seed
        )
        model, wrapper = with_wrapper(start.model, spec.defense, seed=spec.seed)
        view = _view(model.to(context.device), examples, classes, spec, context)
        # What would fail after hours fails now.
        with tempfile.TemporaryDirectory(prefix="rbnas-") as folder, kept_as_it_is(model):
            self._save(model, file := StageFolder(Path(folder)).model_file, {})
            self._check_restores(model, file)
        trained = train(
            model.to(context.device),
            examples,
            spec.defense,
            spec.threat,
            spec.settings,
            seed=spec.loop_seed,
            checkpoints=context.checkpoints,
            progress=context.progress,
            finer=self._finer,
            keeps_defense=spec.keeps_defense,
            device=context.device,
            classes=classes,
            extra_images=self._extra_images,
            view=view,
            keeps_scales=self._fine_tuning.keeps_scales,
            wrapper=wrapper,
            group=self.group,
        )
        if self.group.rank == 0:
            result, weights = trained.result, trained.weights
            # The kept epoch is saved last, so that the model ends with its weights.
            for number in sorted(weights, key=lambda number: number == result.kept_epoch):
                model.train().load_state_dict(weights[number]["model"])
                file = epoch_file(context.folder, result, "best" if number == result.best_epoch else "last")
                self._save(model, file, weights[number]["attacker"])
            self._check_restores(model, context.folder.model_file)
        return trained

    @cached_property
    def _architecture(self) -> Architecture:
        architecture = self.spec.network
        if isinstance(architecture, SearchedNetwork):
            found = result_of(self.context.run, architecture.search, SearchResult)
            architecture = GenotypeNetwork(genotype=found.genotype, size=architecture.size)
        return (
            within_cap(architecture, self._info)
            if isinstance(architecture, GenotypeNetwork)
            else architecture
        )

    def _save(self, model: nn.Module, file: Path, attacker: dict[str, Tensor]) -> None:
        # A file that does not name the defense opens even where its plugin is not installed.
        needed = self.spec.defense if attacker or wraps(self.spec.defense) else None
        new_head = self._fine_tuning.new_head
        save_model(file, model, self._architecture, self._info, needed, attacker, new_head=new_head)

    def _check_restores(self, model: nn.Module, file: Path) -> None:
        if self._restored is None:
            self._restored = restore(file, cast(Header, read_header(file)), self._architecture)
        else:
            load_weights(self._restored.train(), file, self._info.channels)
        check_restores(model.cpu(), self._restored, self._examples.images.batch(torch.arange(2), "cpu"))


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
