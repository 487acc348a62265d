"""Epochs of training under a defense, for searched and fixed networks alike."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn

from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import DivergedError, PluginError
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import derive_seed
from robustbench_nas.data.images import Images
from robustbench_nas.defenses.protocol import Defense
from robustbench_nas.plugins.components import create
from robustbench_nas.runtime.devices import autotuned
from robustbench_nas.runtime.precision import uses_bf16
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.training.batches import Batch, BatchSource, ExtraShare
from robustbench_nas.training.objective import batch_loss, check_defense
from robustbench_nas.training.optimizers import make_optimizer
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


class Trainer:
    """An epoch depends only on the seed, its number and `state_dict`, so a run resumes exactly.

    A step draws nothing on the host and never waits for the device. It copies nothing to the device either,
    unless its images live elsewhere.
    """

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
        classes: int | None = None,
        extra: ExtraShare | None = None,
    ) -> None:
        """`classes` is the number of the model's outputs. By default it is as many as the labels need."""
        self.model, self.threat, self.settings = model.to(device), threat, settings
        self.epochs, self.seed, self.device = epochs, seed, device
        self._classes = classes or int(images.labels.max()) + 1
        self._batches = BatchSource(
            images, settings, classes=self._classes, extra=extra, seed=seed, device=device
        )
        self._defense_name = defense.name
        with seeded_globals(derive_seed(seed, "defense"), device):
            self.defense: Defense = create("defenses", defense)
        check_defense(self.defense, defense.name, settings)
        self._defense_state = self.defense.to(device) if isinstance(self.defense, nn.Module) else nn.Module()
        self._network = _InBFloat16(model) if uses_bf16(settings.precision, device) else model
        self._parameters = list(model.parameters())
        self.optimizer = make_optimizer(model, settings, device)
        self.after_step: Callable[[], None] = lambda: None

    def compile(self) -> None:
        """Compile the network for the steps. In torch 2.11, `Module.compile` skips an `nn.Sequential`."""
        self._network = cast(nn.Module, torch.compile(self._network))

    def run_epoch(self, epoch: int) -> float:
        """Train epoch number `epoch`, counted from 0, and give its mean loss."""
        self._network.train()
        steps, attack_seed = len(self._batches), derive_seed(self.seed, "attack", epoch)
        losses = []
        with seeded_globals(derive_seed(self.seed, "dropout", epoch), self.device), autotuned(self.device):
            for number, batch in enumerate(self._batches.epoch(epoch)):
                done = (epoch + (number + 0.5) / steps) / self.epochs
                losses.append(self._step(batch, ImageGenerator(attack_seed, batch.ids), done))
        loss = torch.stack(losses).mean().item()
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

    def _step(self, batch: Batch, generator: ImageGenerator, done: float) -> Tensor:
        settings = self.settings
        if hasattr(self.defense, "set_progress"):
            self.defense.set_progress(done)
        threat = self.threat.with_eps(self.threat.eps * settings.eps_scale * settings.eps_share(done))
        objective = batch_loss(self.defense, self._network, batch, threat, generator, settings, self._classes)
        awp = settings.awp if done >= (settings.awp_from or 0) else 0
        with worsened(self._parameters, self._checked(objective()), awp) if awp else nullcontext():
            loss = self._checked(objective())
            # This comes after the defense, whose attack may have called backward. Gradients become None
            # rather than zero, so that momentum and weight decay don't move the ops that weren't sampled.
            self.optimizer.zero_grad(set_to_none=True)
            loss.backward()
        if settings.clip:
            nn.utils.clip_grad_norm_(self._parameters, settings.clip)
        for group in self.optimizer.param_groups:
            group["lr"] = settings.learning_rate(done) * group.get("lr_share", 1)
        self.optimizer.step()
        self.after_step()
        return loss.detach()

    def _checked(self, loss: object) -> Tensor:
        if not (isinstance(loss, Tensor) and loss.dim() == 0 and loss.requires_grad):
            raise PluginError(f"The defense {self._defense_name!r} must return one differentiable loss.")
        return loss
