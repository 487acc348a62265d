"""The whole `rb.evaluate` call, probes and all, against torchattacks on the very same module."""

import math

import torch
import torchattacks
from torch import Tensor, nn

import robustbench_nas as rb
from benchmarks.reference_models import reference_case
from benchmarks.speed.timing import Side
from benchmarks.speed.training_races import abanditnas_6
from benchmarks.speed.workloads import Workload, made_up_images
from robustbench_nas.data.built_in.downloads import CIFAR10

_EPS, _STEP, _STEPS = 8 / 255, 2 / 255, 20
_TOLERANCE = 0.04  # The two sides start from other random points, which can tip an image in 32.


def on_resnet20(work: Workload) -> list[Side]:
    """A user's own model, with published weights, on real images."""
    model, x, y = reference_case("resnet20", work.data_dir, work.images)
    return _sides(model.to(work.device), x, y, work)


def on_abanditnas(work: Workload) -> list[Side]:
    """The network is untrained, so PGD fools it at once. This is the best case for stopping early."""
    model, _, images = abanditnas_6(work)
    return _sides(model, images.batch(torch.arange(len(images)), "cpu"), images.labels, work)


def on_unbreakable_abanditnas(work: Workload) -> list[Side]:
    """The worst case. Fresh from its initialiser, the network gives one answer to every image."""
    model = rb.create_model(f"abanditnas-6:channels={work.channels(48)}", dataset="cifar10", seed=0).eval()
    x = made_up_images(CIFAR10.info, work.images).batch(torch.arange(work.images), "cpu")
    return _sides(model.to(work.device), x, model(x[:1].to(work.device)).argmax().cpu().repeat(len(x)), work)


def _sides(model: nn.Module, x: Tensor, y: Tensor, work: Workload) -> list[Side]:
    """Each side finds the share of images that are correct both clean and attacked."""
    attack = torchattacks.PGD(model.eval(), _EPS, _STEP, _STEPS)
    found = []

    def note(accuracy: float) -> None:
        found.append(accuracy)
        side.difference = max(found) - min(found)

    def theirs() -> None:
        robust = []
        for images, labels in zip(
            *(part.to(work.device).split(work.batch_size) for part in (x, y)), strict=True
        ):
            attacked = attack(images, labels)
            with torch.no_grad():
                robust.append((model(images).argmax(1) == labels) & (model(attacked).argmax(1) == labels))
        note(torch.cat(robust).float().mean().item())

    def ours() -> None:
        result = rb.evaluate(model, x, y, eps=_EPS, attacks=[f"pgd:steps={_STEPS},step={_STEP}"])
        note(result.robust_accuracy)

    side = Side("rbnas", ours, math.inf, _TOLERANCE)
    return [Side("torchattacks", theirs), side]
