"""The benchmarks of training. rbnas's side is its own `Trainer`, as `rbnas bench` runs it."""

from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.speed.agreement import step_difference
from benchmarks.speed.plain_networks import PlainNetwork
from benchmarks.speed.plain_ops import copy_weights
from benchmarks.speed.plain_training import PlainTrainer, count_correct, loader
from benchmarks.speed.timing import Side
from benchmarks.speed.workloads import Workload, made_up_images, model_and_images
from robustbench_nas.core.genotype import Genotype
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.data.built_in.downloads import CIFAR10, MNIST
from robustbench_nas.data.images import TensorImages
from robustbench_nas.models.zoo.published import SIX_CELLS
from robustbench_nas.plugins.components import resolve
from robustbench_nas.searching.scorers.supernet import Supernet
from robustbench_nas.searching.settings import SearchSettings
from robustbench_nas.searching.spaces.cells import CellSpace
from robustbench_nas.training.loop.examples import Examples
from robustbench_nas.training.settings import LoopSettings, TrainSettings
from robustbench_nas.training.trainer import Trainer
from robustbench_nas.training.validation.held_out import HeldOutCheck

CIFAR_THREAT, CIFAR_STEP = ThreatModel.parse(0.031), 0.0078
# So long that the schedule leaves the learning rate where the baseline has it.
_EPOCHS = 10_000
# The networks are equal in float64. In float32, channels-last batch norm sums its statistics less
# exactly, which moves a few ReLUs across their kink. An untrained network magnifies bf16's rounding far
# more, so its bound only shows that the update points the same way: unrelated ones differ by 1.4.
_TOLERANCE = {"fp32": 0.1, "bf16": 0.75}
# On a handful of images, the random starts alone move an attack's loss by over 10%.
_FEWEST_COMPARED = 32


@dataclass(frozen=True)
class _Training:
    """A network that both sides train in the same way, from the same weights."""

    work: Workload
    ours: nn.Module
    plain: nn.Module
    images: TensorImages
    recipe: LoopSettings
    threat: ThreatModel
    defense: str
    steps: int
    step: float

    def plain_trainer(self) -> PlainTrainer:
        model = deepcopy(self.plain).to(self.work.device)
        return PlainTrainer(model, self.recipe, eps=self.threat.eps, steps=self.steps, step=self.step)

    def plain_epoch(self) -> tuple[nn.Module, Callable[[], None]]:
        trainer, device = self.plain_trainer(), self.work.device
        batches = loader(self.images.pixels, self.images.labels, self.recipe, device, shuffle=True)
        return trainer.model, partial(trainer.run_epoch, batches, device)

    def our_trainers(self) -> Iterator[tuple[str, Trainer, float, float]]:
        """Each side's name and trainer, then how far its first update is from the baseline's, and may be."""
        batch = self.images.subset(torch.arange(self.work.batch_size))
        for name, switches in {"rbnas": {}, **self.work.switches}.items():
            if not switches.keys() <= type(self.recipe).model_fields.keys():
                continue
            recipe = self.recipe.model_copy(update=switches)
            difference = step_difference(self._trainer(batch, recipe), self.plain_trainer())
            yield name, self._trainer(self.images, recipe), difference, _TOLERANCE[recipe.precision]

    def _trainer(self, images: TensorImages, recipe: LoopSettings) -> Trainer:
        return _trainer(self.ours, images, self.defense, self.threat, recipe, self.work.device)


def search_trial(work: Workload) -> list[Side]:
    """An epoch of FGSM-RS on one sampled network, then its accuracy on held-out images."""
    settings = SearchSettings(channels=work.channels(16), batch_size=work.batch_size)
    supernet, plain = _sampled_networks(settings, work)
    images, threat = made_up_images(MNIST.info, work.images), ThreatModel.parse(0.3)
    # The paper holds out one image for every eleven that it trains on.
    held = images.subset(torch.arange(max(2, work.images // 11)))
    training = _Training(work, supernet, plain, images, settings, threat, "fgsm-rs", 1, 1.25 * threat.eps)
    check = HeldOutCheck(held, threat, batch_size=work.batch_size, seed=0, device=work.device)
    held_batches = loader(held.pixels, held.labels, settings, work.device, shuffle=False)
    plain_model, plain_epoch = training.plain_epoch()

    def plain_trial() -> int:
        plain_epoch()
        return sum(count_correct(plain_model, x.to(work.device), y.to(work.device)) for x, y in held_batches)

    def our_trial(trainer: Trainer) -> float:
        trainer.run_epoch(0)
        return check.answers(trainer.model).accuracy

    ours = [
        Side(name, partial(our_trial, trainer), *rest) for name, trainer, *rest in training.our_trainers()
    ]
    return [Side("plain PyTorch", plain_trial), *ours]


def pgd_training(work: Workload) -> list[Side]:
    model, plain, images = abanditnas_6(work)
    defense = f"pgd:steps=7,step={CIFAR_STEP}"
    return _epochs(
        _Training(work, model, plain, images, _cifar_recipe(work), CIFAR_THREAT, defense, 7, CIFAR_STEP)
    )


def _epochs(training: _Training) -> list[Side]:
    ours = [
        Side(name, partial(trainer.run_epoch, 0), *rest) for name, trainer, *rest in training.our_trainers()
    ]
    return [Side("plain PyTorch", training.plain_epoch()[1]), *ours]


def mnist_pgd_training(work: Workload) -> list[Side]:
    """On a GPU its kernels are so short that launching them sets the pace, unless a graph replays them."""
    channels = work.channels(16)
    model, images = model_and_images(f"abanditnas-6:channels={channels}", MNIST.info, work)
    plain = PlainNetwork(SIX_CELLS, channels, MNIST.info, work.cheap_order).to(work.device)
    copy_weights(model, plain)
    work = replace(work, switches={"no CUDA graph": {"cuda_graphs": False}} if work.switches else {})
    recipe, threat = TrainSettings(batch_size=work.batch_size), ThreatModel.parse(0.3)
    return _epochs(_Training(work, model, plain, images, recipe, threat, "pgd:steps=40,step=0.01", 40, 0.01))


def learned_optimizer(work: Workload) -> list[Side]:
    """Both sides are rbnas's. They agree if their attacks raise one batch's loss about as far."""
    compared = max(work.batch_size, _FEWEST_COMPARED)
    model, batch = model_and_images(
        f"vgg16:width={work.width}", CIFAR10.info, replace(work, batch_size=compared, batches=1)
    )
    images, recipe = made_up_images(CIFAR10.info, work.images), _cifar_recipe(work)
    losses, epochs = [], []
    for defense in ("pgd:steps=10", "rnn-adv:steps=10"):
        trainer = partial(_trainer, model, defense=defense, threat=CIFAR_THREAT, device=work.device)
        losses.append(trainer(batch, recipe=LoopSettings(batch_size=compared)).run_epoch(0))
        epochs.append(partial(trainer(images, recipe=recipe).run_epoch, 0))
    return [Side("pgd", epochs[0]), Side("rnn-adv", epochs[1], abs(losses[1] / losses[0] - 1), 0.1)]


def abanditnas_6(work: Workload) -> tuple[nn.Module, nn.Module, TensorImages]:
    """rbnas's network, its plain twin, and images."""
    channels = work.channels(48)
    model, images = model_and_images(f"abanditnas-6:channels={channels}", CIFAR10.info, work)
    plain = PlainNetwork(SIX_CELLS, channels, CIFAR10.info, work.cheap_order).to(work.device)
    copy_weights(model, plain)
    return model, plain, images


def _cifar_recipe(work: Workload) -> TrainSettings:
    return TrainSettings(batch_size=work.batch_size, pad=4, flip=True, cutout=16)


def _trainer(
    model: nn.Module,
    images: TensorImages,
    defense: str,
    threat: ThreatModel,
    recipe: LoopSettings,
    device: torch.device,
) -> Trainer:
    component = resolve("defenses", defense)
    return Trainer(
        deepcopy(model), Examples.of(images), component, threat, recipe, epochs=_EPOCHS, seed=0, device=device
    )


def _sampled_networks(settings: SearchSettings, work: Workload) -> tuple[nn.Module, nn.Module]:
    """The weight-sharing network and a plain one of just its sampled ops, which are all equally common."""
    space = CellSpace(settings)
    genotype = space.sampled([edge % choices for edge, choices in enumerate(space.choices)])
    supernet = Supernet(MNIST.info, settings)
    supernet.select(genotype)
    supernet(torch.rand(2, 1, 28, 28)).sum().backward()
    sampled = [weight for weight in supernet.parameters() if weight.grad is not None]
    supernet.zero_grad()
    return supernet, _plain_twin(genotype, sampled, settings.channels, work.cheap_order)


def _plain_twin(genotype: Genotype, weights: Iterable[Tensor], channels: int, cheap_order: bool) -> nn.Module:
    plain = PlainNetwork(genotype, channels, MNIST.info, cheap_order)
    for old, new in zip(plain.parameters(), weights, strict=True):
        old.data.copy_(new)
    # As in rbnas's search, batch norm uses each batch's own statistics.
    return torch.func.replace_all_batch_norm_modules_(plain)
