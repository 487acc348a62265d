"""The benchmark of PGD-20: rbnas's evaluator against torchattacks on the plain network."""

import torch
import torchattacks
from torch import Tensor, nn

from benchmarks.speed.agreement import stray_share
from benchmarks.speed.plain_training import count_correct, loader
from benchmarks.speed.timing import Side
from benchmarks.speed.training_races import CIFAR_STEP, CIFAR_THREAT, abanditnas_6
from benchmarks.speed.workloads import Workload
from robustbench_nas.data.images import Images
from robustbench_nas.evaluation.evaluator import Extras, attack_in
from robustbench_nas.evaluation.session import Conditions, opened
from robustbench_nas.plugins.components import resolve
from robustbench_nas.runtime.precision import full_precision
from robustbench_nas.training.settings import LoopSettings

_STEPS = 20


def pgd_attack(work: Workload) -> list[Side]:
    """Each side classifies the clean images, takes every step on every image, and scores the result."""
    model, plain, images = abanditnas_6(work)
    device, labels = work.device, images.labels
    batches = loader(images.pixels, labels, LoopSettings(batch_size=work.batch_size), device, shuffle=False)
    their_attack = torchattacks.PGD(plain.eval(), CIFAR_THREAT.eps, CIFAR_STEP, _STEPS)

    def theirs() -> None:
        for x, y in batches:
            x, y = x.to(device), y.to(device)
            count_correct(plain, x, y)
            count_correct(plain, their_attack(x, y), y)

    difference = _difference(model, plain, images.subset(torch.arange(work.batch_size)), work)
    return [Side("torchattacks", theirs), Side("rbnas", lambda: _ours(model, images, work), difference, 0.01)]


def _ours(model: nn.Module, images: Images, work: Workload) -> None:
    attack = resolve("attacks", f"pgd:steps={_STEPS},step={CIFAR_STEP}")
    # Asking for the adversarial images makes the attack take every step on every image.
    conditions = Conditions(seed=0, device=work.device, batch_size=work.batch_size)
    with opened(model, images, CIFAR_THREAT, conditions) as session:
        attack_in(session, attack, Extras(needs_strong_images=True))


def _difference(model: nn.Module, plain: nn.Module, batch: Images, work: Workload) -> float:
    """torchattacks takes one step from each of rbnas's iterates, and should land on the next."""
    seen: list[Tensor] = []
    with model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        _ours(model, batch, work)
    attacked = [index for index, point in enumerate(seen) if point.requires_grad][-_STEPS:]
    iterates = [seen[index].detach() for index in (*attacked, attacked[-1] + 1)]
    x, y = batch.batch(torch.arange(len(batch)), work.device), batch.labels.to(work.device)
    one_step = torchattacks.PGD(plain, eps=1, alpha=CIFAR_STEP, steps=1, random_start=False)
    with full_precision(work.device):
        return stray_share(iterates, _STEPS, lambda before: CIFAR_THREAT.project(one_step(before, y), x))
