"""Epochs of training under a defense, for searched and fixed networks alike."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import DivergedError, InputError
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import derive_seed
from robustbench_nas.data.images import Images
from robustbench_nas.data.reading.extra_images import ExtraImages
from robustbench_nas.defenses.method import introduce, per_example_state, take_logged
from robustbench_nas.defenses.protocol import Defense, checked_under
from robustbench_nas.plugins.components import create
from robustbench_nas.runtime.devices import autotuned
from robustbench_nas.runtime.precision import uses_bf16
from robustbench_nas.runtime.process_group import ProcessGroup
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.runtime.torch_internals import is_batch_norm, leaves_of, map_tensors
from robustbench_nas.training.loop.batches import Batch, BatchSource, first_images
from robustbench_nas.training.loop.examples import Examples
from robustbench_nas.training.settings import LoopSettings, TrainSettings
from robustbench_nas.training.step.cuda_graph import Replayed
from robustbench_nas.training.step.defense_state import (
    defense_state_dict,
    load_defense_state,
    parameters_to_train,
    state_of,
)
from robustbench_nas.training.step.function import Step
from robustbench_nas.training.step.objective import Objective, check_defense
from robustbench_nas.training.step.optimizers import load_moments, make_optimizer
from robustbench_nas.training.step.shards import Shard
from robustbench_nas.training.step.synchronised import Synchronised
from robustbench_nas.training.step.view import View
from robustbench_nas.training.validation.held_out import HeldOutCheck
from robustbench_nas.training.validation.smoothed import held_out_check

_WORTH_A_GRAPH = 12  # In an epoch of fewer steps, capturing and checking a graph costs more than it saves.


class Adjustment(NamedTuple):
    """How a training that has gone back departs from its settings."""

    added_steps: int = 0
    lr_factor: float = 1.0
    ramp: tuple[float, float] | None = None
    """The fractions of the training between which eps rises from zero again."""


class _InBFloat16(nn.Module):
    """Only the network runs in bf16; pixels, perturbations and losses stay in fp32."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16):
            return map_tensors(Tensor.float, self.model(x))


class Trainer:
    """An epoch depends only on the seed, its number and `state_dict`, so a run resumes exactly.

    Every process of the `group` has one, and makes the same calls.
    """

    def __init__(
        self,
        model: nn.Module,
        examples: Examples,
        defense: Component,
        threat: ThreatModel,
        settings: LoopSettings,
        *,
        epochs: int,
        seed: int,
        device: torch.device,
        classes: int | None = None,
        extra_images: ExtraImages | None = None,
        view: View = View(),  # noqa: B008 (It is frozen.)
        keeps_scales: bool = False,
        wrapper: Defense | None = None,
        group: ProcessGroup | None = None,
    ) -> None:
        """`classes` is the number of the model's outputs. By default it is as many as the labels need.

        `wrapper` is the instance of the defense that wrapped the model, if one did.
        """
        self.model, self.settings = model.to(device), settings
        self.epochs, self.seed, self.device, self.group = epochs, seed, device, group or ProcessGroup()
        classes = classes or int(examples.images.labels.max()) + 1
        self.batches = BatchSource(
            examples, extra_images, settings, classes=classes, seed=seed, device=device
        )
        with seeded_globals(derive_seed(seed, "defense"), device):
            # A part that is both in the wrapper and in the loss must be the same part.
            is_shared = wrapper is not None and parameters_to_train(wrapper)
            instance = cast(Defense, wrapper if is_shared else create("defenses", defense))
            count = examples.total + (len(extra_images) if extra_images else 0)
            introduce(instance, count, classes, first_images(examples.images).shape[1:], examples.rows)
        check_defense(instance, defense.name, settings)
        self.threat = checked_under(instance, threat)
        state_of(instance).to(device)
        self._eps_is_a_number = defense.is_users or threat.plugin is not None
        self.network = view.of(model)
        """The module that gives the model's logits."""
        self.steps_on_logits = not view.defense_reads_all
        for layer in model.modules():
            if settings.batch_norm_momentum and is_batch_norm(layer):
                layer.momentum = settings.batch_norm_momentum
        objective = self._objective(instance, defense.name, classes)
        own = set(model.parameters())
        others = [weight for weight in parameters_to_train(instance) if weight not in own]
        if not any(weight.requires_grad for weight in (*own, *others)):
            raise InputError("Every weight of the network is frozen. Unfreeze some, with requires_grad_().")
        optimizer = make_optimizer(model, others, settings, device, keeps_scales)
        self.step = Step(model, objective, optimizer, threat, self.group)
        self.parts = self.group.size
        """Into how many micro-batches each batch is cut, among all processes."""
        is_compiled = isinstance(settings, TrainSettings) and settings.compile
        self._replays = settings.cuda_graphs and device.type == "cuda" and self.group.size == 1
        self._replays &= self.batches.steps >= _WORTH_A_GRAPH and not is_compiled
        self.adjustment = Adjustment()
        self.after_step: Callable[[], None] = lambda: None
        self.logged: dict[str, float] = {}
        """The defense's own numbers in the last epoch."""
        self._take_first_ranks_state()

    def _objective(self, defense: Defense, name: str, classes: int) -> Objective:
        settings, stepped = self.settings, self.network if self.steps_on_logits else self.model
        stepped = _InBFloat16(stepped) if uses_bf16(settings.precision, self.device) else stepped
        objective = Objective(defense, name, stepped, settings, classes)
        if isinstance(settings, TrainSettings) and settings.compile:
            # In torch 2.11, `Module.compile` skips an `nn.Sequential`.
            objective.model = cast(nn.Module, torch.compile(stepped))
            objective.frozen_in_attacks = list(self.model.parameters())
        if isinstance(settings, TrainSettings) and settings.sync_batch_norm and self.group.size > 1:
            if self.device.type != "cuda":
                raise InputError(
                    "torch synchronises batch norm only on CUDA. Set train.sync_batch_norm = false."
                )
            objective.model = Synchronised(objective.model)
        return objective

    @property
    def defense(self) -> Defense:
        return self.step.objective.defense

    def check_on(self, images: Images, *, balanced: bool) -> HeldOutCheck:
        # Batch norm in train mode reads a whole batch, so the check's are as large as the training's.
        size = max(2, math.ceil(self.settings.batch_size / self.parts))
        return held_out_check(
            images,
            self.threat,
            batch_size=size,
            seed=self.seed,
            device=self.device,
            balanced=balanced,
            group=self.group,
        )

    def attack_in_train_mode(self) -> None:
        """Switch one of our own defenses, of which most are frozen dataclasses."""
        defense: Any = self.defense
        if isinstance(defense, nn.Module):
            defense.mode = "train"  # type: ignore[assignment]
        else:
            self.step.objective.defense = replace(defense, mode="train")

    def eps_fraction(self, done: float) -> float:
        fraction = self.settings.eps_fraction(done)
        if ramp := self.adjustment.ramp:
            fraction = min(fraction, max(0.0, (done - ramp[0]) / (ramp[1] - ramp[0])))
        return fraction

    def run_epoch(self, epoch: int) -> float:
        """Train epoch number `epoch`, counted from 0, and return its mean loss."""
        settings, step, count, losses = self.settings, self.step, self.batches.steps, []
        moments = [(epoch + (number + 0.5) / count) / self.epochs for number in range(count)]
        budgets = [self.threat.eps * settings.eps_scale * self.eps_fraction(done) for done in moments]
        rates = [settings.learning_rate(done) * self.adjustment.lr_factor for done in moments]
        seeds = torch.randint(2**62, (count,), generator=self.batches.generator("attack", epoch))
        inputs = zip(
            moments,
            self.batches.epoch(
                epoch, self.parts, self.group, per_example=bool(per_example_state(self.defense))
            ),
            # A user's defense is promised a Python number.
            budgets if self._eps_is_a_number else torch.tensor(budgets).to(self.device),
            torch.tensor(rates).to(self.device),
            seeds.to(self.device),
            strict=True,
        )
        kind = None
        step.objective.model.train()
        step.objective.added_steps = self.adjustment.added_steps
        dropout_seed = derive_seed(self.seed, "dropout", epoch, self.group.rank)
        with seeded_globals(dropout_seed, self.device), autotuned(self.device):
            for done, (batch, shard), eps, rate, seed in inputs:
                if hasattr(self.defense, "set_progress"):
                    self.defense.set_progress(done)
                step.perturbs_weights = settings.awp > 0 and done >= (settings.awp_from or 0)
                if kind != (kind := (shard, step.perturbs_weights)):
                    run = self._runner(shard)
                losses.append(run(*batch, eps, rate, seed))
                self.after_step()
        self._take_first_ranks_state()
        self.logged, loss = take_logged(self.defense), torch.stack(losses).mean().item()
        sums = torch.stack([weight.sum() for weight in self.model.parameters()])
        if not (math.isfinite(loss) and sums.isfinite().all()):
            raise DivergedError(f"Training diverged in epoch {epoch + 1} (loss {loss:g}). Try a lower lr.")
        return loss

    def _runner(self, shard: Shard) -> Callable[..., Tensor]:
        """Returns the step for batches of one shape. It serves one epoch, since state may change between."""

        def call(x: Tensor, y: Tensor, ids: Tensor, eps: Tensor, rate: Tensor, seed: Tensor) -> Tensor:
            return self.step(Batch(x, y, ids), shard, eps, rate, seed)

        if self._replays and (self._eps_is_a_number or hasattr(self.defense, "set_progress")):
            self._stop_replaying("the defense may change in Python from step to step")
        return Replayed(self.step, call, self._stop_replaying) if self._replays else call

    def _stop_replaying(self, reason: str) -> None:
        self._replays = False
        print(f"The step is not replayed as a CUDA graph: {reason}.")

    def _take_first_ranks_state(self) -> None:
        """A model may draw or record more than a step exchanges. Checks and checkpoints need one state."""
        if self.group.size > 1:
            state = leaves_of([self.model.train().state_dict(), state_of(self.defense).state_dict()])
            self.group.broadcast([part for part in state if isinstance(part, Tensor)])

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.train().state_dict(),  # Some layers merge their weights in eval mode.
            "optimizer": self.step.optimizer.state_dict(),
            "defense": defense_state_dict(self.defense),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.train().load_state_dict(state["model"])
        load_moments(self.step.optimizer, state["optimizer"])
        load_defense_state(self.defense, state["defense"])
