"""The whole `rb.evaluate` call, probes and all, against torchattacks on the very same module."""

import torch
import torchattacks
from torch import Tensor, nn

import robustbench_nas as rb
from benchmarks.reference_models import reference_case
from benchmarks.speed.timing import Side
from benchmarks.speed.training_races import abanditnas_6
from benchmarks.speed.workloads import Workload

_EPS, _STEP, _STEPS = 8 / 255, 2 / 255, 20
_UNBREAKABLE_LEAD = 50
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
    """The worst case: one class always wins, so every image takes every step."""
    model, _, images = abanditnas_6(work)
    head = [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1]
    head.bias.data[0] += _UNBREAKABLE_LEAD
    return _sides(model, images.batch(torch.arange(len(images)), "cpu"), 0 * images.labels, work)


def _sides(model: nn.Module, x: Tensor, y: Tensor, work: Workload) -> list[Side]:
    """Each side finds the share of images that are correct both clean and attacked."""
    attack = torchattacks.PGD(model.eval(), _EPS, _STEP, _STEPS)
    found = {}

    def theirs() -> None:
        robust = []
        for images, labels in zip(
            *(part.to(work.device).split(work.batch_size) for part in (x, y)), strict=True
        ):
            attacked = attack(images, labels)
            with torch.no_grad():
                robust.append((model(images).argmax(1) == labels) & (model(attacked).argmax(1) == labels))
        found["theirs"] = torch.cat(robust).float().mean().item()

    def ours() -> None:
        result = rb.evaluate(model, x, y, eps=_EPS, attacks=[f"pgd:steps={_STEPS},step={_STEP}"])
        found["ours"] = result.robust_accuracy

    theirs()
    ours()
    return [
        Side("torchattacks", theirs),
        Side("rbnas", ours, abs(found["ours"] - found["theirs"]), _TOLERANCE),
    ]
