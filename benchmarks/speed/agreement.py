"""Whether rbnas and the baseline compute the same thing."""

from collections.abc import Callable
from copy import deepcopy
from itertools import pairwise

import torch
from torch import Tensor, nn

from benchmarks.speed.plain_training import PlainTrainer
from robustbench_nas.runtime.precision import full_precision
from robustbench_nas.training.trainer import Trainer


def step_difference(ours: Trainer, plain: PlainTrainer) -> float:
    """The larger of the share of pixels that an attack step moves elsewhere, and the update's relative error.

    `ours` must hold one batch. The baseline takes each step from rbnas's last iterate: an untrained network
    is so chaotic that a few signs flipped by rounding would otherwise send the two far apart.
    """
    our_start, plain_start = deepcopy(ours.model), deepcopy(plain.model)
    with full_precision(ours.device):
        x, y, iterates = _watched_epoch(ours)
        moved_elsewhere = stray_share(
            iterates, plain.steps, lambda before: plain.attack(x, y, before, steps=1)
        )
        plain.learn(iterates[-1], y)
    expected = _update(plain.model, plain_start)
    return max(((_update(ours.model, our_start) - expected).norm() / expected.norm()).item(), moved_elsewhere)


def stray_share(iterates: list[Tensor], steps: int, plain_step: Callable[[Tensor], Tensor]) -> float:
    """The largest share of pixels that one of rbnas's steps moves elsewhere than the baseline's does."""
    if len(iterates) != steps + 1 or len({iterate.shape for iterate in iterates}) > 1:
        return 1.0
    return max(
        ((plain_step(before) - after).abs() > 1e-6).float().mean().item()
        for before, after in pairwise(iterates)
    )


def _watched_epoch(trainer: Trainer) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The batch, and every input that the network saw."""
    defense, batch, iterates = trainer.defense, [], []

    def watched(model: nn.Module, x: Tensor, y: Tensor, *rest: object) -> Tensor:
        batch.extend((x, y))
        outer = nn.Sequential(model)
        outer.register_forward_pre_hook(lambda _, inputs: iterates.append(inputs[0].detach()))
        return defense(outer, x, y, *rest)

    trainer.step.objective.defense = watched
    trainer.run_epoch(0)
    x, y = batch
    return x, y, iterates


def _update(trained: nn.Module, start: nn.Module) -> Tensor:
    pairs = zip(trained.parameters(), start.parameters(), strict=True)
    return torch.cat([(new - old).detach().flatten() for new, old in pairs if new.grad is not None])
