"""Epochs of training under a defense, for searched and fixed networks alike."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import DivergedError, PluginError
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import derive_seed
from robustbench_nas.data.augment import augment
from robustbench_nas.data.images import Images
from robustbench_nas.defenses.protocol import Defense
from robustbench_nas.plugins.components import create
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.training.settings import LoopSettings
from robustbench_nas.training.weight_perturbation import worsened


class _InBFloat16(nn.Module):
    """Only the network runs in bf16; pixels, perturbations and losses stay in fp32."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16):
            return self.model(x).float()


def even_batches(rows: Tensor, batch_size: int) -> tuple[Tensor, ...]:
    """Batches of nearly equal size. None is a lone image, which batch norm cannot take."""
    return rows.tensor_split(max(1, min(math.ceil(len(rows) / batch_size), len(rows) // 2)))


class Trainer:
    """An epoch depends only on the seed, its number and `state_dict`, so a run resumes exactly."""

    def __init__(
        self,
        model: nn.Module,
        images: Images,
        defense: Component,
        threat: ThreatModel,
        settings: LoopSettings,
        *,
        epochs: int,
        seed: int,
        device: torch.device,
    ) -> None:
        self.model, self.images = model.to(device), images.to(device)
        self.threat, self.settings = threat, settings
        self.epochs, self.seed, self.device = epochs, seed, device
        self._defense_name = defense.name
        with seeded_globals(derive_seed(seed, "defense"), device):
            self.defense: Defense = create("defenses", defense)
        self._defense_state = (self.defense if isinstance(self.defense, nn.Module) else nn.Module()).to(
            device
        )
        self._network = _InBFloat16(model) if settings.precision == "bf16" else model
        self._parameters = list(model.parameters())
        self.optimizer = _optimizer(self._parameters, settings, device)
        self.after_step: Callable[[], None] = lambda: None

    def run_epoch(self, epoch: int) -> float:
        """Train epoch number `epoch`, counted from 0, and give its mean loss."""
        self._network.train()
        with seeded_globals(derive_seed(self.seed, "dropout", epoch), self.device):
            loss = torch.stack([self._step(*batch) for batch in self._batches(epoch)]).mean().item()
        if not math.isfinite(loss) or not torch.stack([p.sum() for p in self._parameters]).isfinite().all():
            raise DivergedError(f"Training diverged in epoch {epoch + 1} (loss {loss:g}). Try a lower lr.")
        return loss

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._stateful_parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._stateful_parts().items():
            part.load_state_dict(state[name])

    def _stateful_parts(self) -> dict[str, nn.Module | torch.optim.Optimizer]:
        return {"model": self.model, "optimizer": self.optimizer, "defense": self._defense_state}

    def _batches(self, epoch: int) -> Iterator[tuple[Tensor, Tensor, ImageGenerator, float]]:
        settings = self.settings
        shuffler = torch.Generator().manual_seed(derive_seed(self.seed, "batches", epoch))
        order = torch.randperm(len(self.images), generator=shuffler)
        batches = even_batches(order[: settings.images_per_epoch(len(order))], settings.batch_size)
        attack_seed = derive_seed(self.seed, "attack", epoch)
        for number, rows in enumerate(batches):
            x = self.images.batch(rows, self.device)
            yield (
                augment(x, shuffler, pad=settings.pad, flip=settings.flip, cutout=settings.cutout),
                self.images.labels[rows].to(self.device),
                ImageGenerator(attack_seed, rows.to(self.device)),
                (epoch + (number + 0.5) / len(batches)) / self.epochs,
            )

    def _step(self, x: Tensor, y: Tensor, generator: ImageGenerator, done: float) -> Tensor:
        threat = self.threat.with_eps(self.threat.eps * self.settings.eps_share(done))
        objective, awp = partial(self._loss, x, y, threat, generator), self.settings.awp
        with worsened(self._parameters, objective(), awp) if awp else nullcontext():
            loss = objective()
            # After the defense, whose attack may have called backward. And to None, not to zero:
            # momentum and weight decay must not move the ops that weren't sampled.
            self.optimizer.zero_grad(set_to_none=True)
            loss.backward()
        if self.settings.clip:
            nn.utils.clip_grad_norm_(self._parameters, self.settings.clip)
        self.optimizer.param_groups[0]["lr"] = self.settings.learning_rate(done)
        self.optimizer.step()
        self.after_step()
        return loss.detach()

    def _loss(self, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator) -> Tensor:
        loss = self.defense(self._network, x, y, threat, generator)
        if not (isinstance(loss, Tensor) and loss.dim() == 0 and loss.requires_grad):
            raise PluginError(f"The defense {self._defense_name!r} must return one differentiable loss.")
        return loss


def _optimizer(
    parameters: list[nn.Parameter], settings: LoopSettings, device: torch.device
) -> torch.optim.Optimizer:
    fused_on_cuda = settings.fused and device.type == "cuda"
    if settings.optimizer == "adam":
        return torch.optim.Adam(
            parameters,
            lr=settings.lr,
            betas=(settings.momentum, 0.999),
            weight_decay=settings.weight_decay,
            fused=fused_on_cuda or device.type == "cpu" or None,
        )
    sgd = torch.optim.SGD(
        parameters,
        settings.lr,
        settings.momentum,
        weight_decay=settings.weight_decay,
        fused=fused_on_cuda or None,
    )
    # The fused step fails if only some parameters have momentum yet, as happens in a search.
    for parameter in parameters:
        sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd
