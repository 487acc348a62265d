"""Epochs of training under a defense, for searched and fixed networks alike."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import DivergedError, InputError, PluginError
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import derive_seed
from robustbench_nas.data.images import Images
from robustbench_nas.defenses.method import introduce, per_example_state, take_logged
from robustbench_nas.defenses.protocol import Defense
from robustbench_nas.evaluation.probes.gradient_errors import graph_nodes
from robustbench_nas.plugins.components import create
from robustbench_nas.runtime.devices import autotuned
from robustbench_nas.runtime.precision import uses_bf16
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.runtime.torch_internals import is_batch_norm, map_tensors
from robustbench_nas.training.batches import Batch, BatchSource, ExtraShare, first_images
from robustbench_nas.training.cut import Cut
from robustbench_nas.training.defense_state import optimised_by, parameters_to_train, state_of
from robustbench_nas.training.held_out import HeldOutCheck
from robustbench_nas.training.objective import Objective, check_defense
from robustbench_nas.training.optimizers import make_optimizer
from robustbench_nas.training.parts import BatchPart, Parts, Sharing, Terms, parts_matter
from robustbench_nas.training.settings import LoopSettings, TrainSettings
from robustbench_nas.training.synchronised import synchronising
from robustbench_nas.training.view import View
from robustbench_nas.training.weight_perturbation import layers_of, worsened

_MOMENTUM_SWING = 0.1


class Adjustment(NamedTuple):
    """How a training that has gone back departs from its settings."""

    added_steps: int = 0
    lr_share: float = 1.0
    ramp: tuple[float, float] | None = None
    """The shares of the training between which eps rises from zero again."""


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
        view: View = View(),  # noqa: B008 (It is frozen.)
        keeps_scales: bool = False,
        wrapper: Defense | None = None,
        sharing: Sharing | None = None,
    ) -> None:
        """`classes` is the number of the model's outputs. By default it is as many as the labels need.

        `wrapper` is the instance of the defense that wrapped the model, if one did.
        """
        self.model, self.threat, self.settings = model.to(device), threat, settings
        self.epochs, self.seed, self.device = epochs, seed, device
        self.images = settings.images_per_epoch(len(images))
        """How many an epoch has."""
        classes = classes or int(images.labels.max()) + 1
        self._batches = BatchSource(images, settings, classes=classes, extra=extra, seed=seed, device=device)
        self._defense_name = defense.name
        with seeded_globals(derive_seed(seed, "defense"), device):
            # A part that is both in the wrapper and in the loss must be the same part.
            instance: Defense = (
                wrapper
                if wrapper is not None and parameters_to_train(wrapper)
                else create("defenses", defense)
            )
            examples = len(images) + (len(extra.images) if extra else 0)
            introduce(instance, examples, classes, first_images(images).shape[1:])
        check_defense(instance, defense.name, settings)
        self._defense_state = state_of(instance).to(device)
        self.network = view.of(model)
        """What gives the model's logits."""
        self.steps_on_logits = not view.defense_reads_all
        stepped = self.network if self.steps_on_logits else model
        stepped = _InBFloat16(stepped) if uses_bf16(settings.precision, device) else stepped
        self.objective = Objective(instance, stepped, settings, classes)
        self._parameters, own = list(model.parameters()), set(model.parameters())
        self._others = [weight for weight in parameters_to_train(self.defense) if weight not in own]
        if not any(weight.requires_grad for weight in (*own, *self._others)):
            raise InputError("Every weight of the network is frozen. Unfreeze some, with requires_grad_().")
        self.optimizer = make_optimizer(model, self._others, settings, device, keeps_scales)
        for layer in model.modules():
            if settings.batch_norm_momentum and is_batch_norm(layer):
                layer.momentum = settings.batch_norm_momentum
        self._share_out(sharing or Sharing(), defense)
        self.adjustment, self.has_switched_mode = Adjustment(), False
        self.idle_parameters: int | None = None
        """How many parameters in the first step's loss no optimiser has."""
        self.after_step: Callable[[], None] = lambda: None
        self.logged: dict[str, float] = {}
        """The defense's own numbers in the last epoch."""
        self._like_a_loss = torch.empty((), device=device)

    def _share_out(self, sharing: Sharing, defense: Component) -> None:
        settings = self.settings if isinstance(self.settings, TrainSettings) else TrainSettings()
        has_norms = any(map(is_batch_norm, self.model.modules()))
        self.team, self._synchronises = sharing.team, settings.sync_batch_norm and sharing.team.size > 1
        if settings.sync_batch_norm and sharing.processes > 1 and self.device.type != "cuda":
            raise InputError("torch synchronises batch norm only on CUDA. Set train.sync_batch_norm = false.")
        count = sharing.parts(settings.batch_parts, is_fixed=parts_matter(settings, has_norms, defense))
        if settings.sync_batch_norm and settings.batch_size < 2 * count:
            raise InputError(f"train.sync_batch_norm needs two images in each of a batch's {count} parts.")
        self.cut = Cut(count, self.team)
        self.parts = Parts(self.cut, self.model, self.defense, self.device)
        self.norms_see_less = has_norms and sharing.finer > 1
        """Whether want of memory has changed the images from which batch norm takes its statistics."""

    @property
    def defense(self) -> Defense:
        return self.objective.defense

    def check_on(self, images: Images, *, balanced: bool) -> HeldOutCheck:
        return HeldOutCheck(
            images,
            self.threat,
            batch_size=self.settings.batch_size,
            seed=self.seed,
            device=self.device,
            balanced=balanced,
            cut=self.cut,
        )

    def compile(self) -> None:
        """Compile the network for the steps. In torch 2.11, `Module.compile` skips an `nn.Sequential`."""
        self.objective.model = cast(nn.Module, torch.compile(self.objective.model))
        self.objective.frozen_in_attacks = self._parameters

    def attack_in_train_mode(self) -> None:
        """For one of our own defenses, of which most are frozen."""
        defense: Any = self.defense
        self.has_switched_mode = True
        if isinstance(defense, nn.Module):
            defense.mode = "train"  # type: ignore[assignment]
        else:
            self.objective.defense = replace(defense, mode="train")

    def eps_share(self, done: float) -> float:
        share = self.settings.eps_share(done)
        if ramp := self.adjustment.ramp:
            share = min(share, max(0.0, (done - ramp[0]) / (ramp[1] - ramp[0])))
        return share

    def run_epoch(self, epoch: int) -> float:
        """Train epoch number `epoch`, counted from 0, and give its mean loss."""
        self.objective.model.train()
        self.parts.start_epoch()
        sizes, attack_seed = self._batches.sizes, derive_seed(self.seed, "attack", epoch)
        losses, self._synchronised = [], synchronising(self.model) if self._synchronises else nullcontext
        with (
            seeded_globals(derive_seed(self.seed, "dropout", epoch), self.device),
            autotuned(self.device),
            self.team.in_step(),
        ):
            for number, batch in enumerate(self._batches.epoch(epoch, self.cut.rows)):
                self.parts.begin(batch, sizes[number])
                done = (epoch + (number + 0.5) / len(sizes)) / self.epochs
                losses.append(self._step(batch, attack_seed, done))
        self.logged = take_logged(self.defense)
        loss = torch.stack(losses).mean().item()
        if not math.isfinite(loss) or not torch.stack([p.sum() for p in self._parameters]).isfinite().all():
            raise DivergedError(f"Training diverged in epoch {epoch + 1} (loss {loss:g}). Try a lower lr.")
        return loss

    def state_dict(self) -> dict[str, Any]:
        self.model.train()  # Some layers merge their weights in eval mode.
        return {name: part.state_dict() for name, part in self._stateful_parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.train()
        for name, part in self._stateful_parts().items():
            part.load_state_dict(state[name])

    def brief_team(self, *, to_train: bool) -> None:
        """Give the other processes this one's state. For a check they need no optimiser."""
        if self.team.size > 1:
            state = {
                name: part for name, part in self.state_dict().items() if to_train or name != "optimizer"
            }
            self.team.tell(
                {"state": state, "adjustment": tuple(self.adjustment), "switched": self.has_switched_mode}
            )

    def take_briefing(self, briefing: dict[str, Any]) -> None:
        self.model.train()
        for name, state in briefing["state"].items():
            self._stateful_parts()[name].load_state_dict(state)
        self.adjustment = Adjustment(*briefing["adjustment"])
        if briefing["switched"]:
            self.attack_in_train_mode()

    def _stateful_parts(self) -> dict[str, nn.Module | torch.optim.Optimizer]:
        return {"model": self.model, "optimizer": self.optimizer, "defense": self._defense_state}

    def _step(self, batch: Batch, attack_seed: int, done: float) -> Tensor:
        settings, added_steps = self.settings, self.adjustment.added_steps
        if hasattr(self.defense, "set_progress"):
            self.defense.set_progress(done)
        threat = self.threat.with_eps(self.threat.eps * settings.eps_scale * self.eps_share(done))
        objectives = self.parts.each(
            lambda part: self.objective.of(
                part.batch, threat, ImageGenerator(attack_seed, part.batch.ids), added_steps
            )
        )
        awp = settings.awp if done >= (settings.awp_from or 0) else 0
        with self._synchronised(), self._worsened(objectives, batch.ids, awp) if awp else nullcontext():
            loss = self._backward(objectives)
        self.parts.share_rows(per_example_state(self.defense), batch.ids)
        if settings.clip:
            nn.utils.clip_grad_norm_([*self._parameters, *self._others], settings.clip)
        rate = settings.learning_rate(done)
        for group in self.optimizer.param_groups:
            group["lr"] = rate * self.adjustment.lr_share * group.get("lr_share", 1)
            if settings.cycle_momentum and "momentum" in group:
                swing = min(_MOMENTUM_SWING, settings.momentum, 2 * (1 - settings.momentum))
                group["momentum"] = settings.momentum + swing * (0.5 - rate / settings.lr)
        self.optimizer.step()
        self.after_step()
        return loss

    def _worsened(
        self, objectives: Sequence[Callable[[], Tensor]], ids: Tensor, share: float
    ) -> AbstractContextManager[None]:
        layers, before = (
            layers_of(self._parameters),
            [table[ids] for table in per_example_state(self.defense)],
        )
        gradients = self.parts.mean(
            lambda part: torch.autograd.grad(
                self._checked(objectives[part.number]()), layers, allow_unused=True
            ),
            layers,
        )
        # The defense is called again in this step, and its state must move once.
        for table, rows in zip(per_example_state(self.defense), before, strict=True):
            table[ids] = rows
        return worsened(layers, gradients, share)

    def _backward(self, objectives: Sequence[Callable[[], Tensor]]) -> Tensor:
        """Give the weights their gradients, and return the loss."""
        weights = [weight for weight in (*self._parameters, *self._others) if weight.requires_grad]

        def terms(part: BatchPart) -> Terms:
            loss = self._checked(objectives[part.number]())
            if self.idle_parameters is None:
                self.idle_parameters = self._count_idle(loss)
            # This comes after the defense, whose attack may have called backward. Gradients become None
            # rather than zero, so that momentum and weight decay don't move the ops that weren't sampled.
            self.optimizer.zero_grad(set_to_none=True)
            loss.backward()
            return [loss.detach(), *(weight.grad for weight in weights)]

        loss, *gradients = self.parts.mean(terms, [self._like_a_loss, *weights])
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        assert loss is not None
        # A view would keep all of this step's gradients alive until the epoch ends.
        return loss if self.cut.is_whole else loss.clone()

    def _count_idle(self, loss: Tensor) -> int:
        known = {*self._parameters, *self._others, *optimised_by(self.defense)}
        leaves = {getattr(node, "variable", None) for node in graph_nodes(loss)}
        return sum(leaf.numel() for leaf in leaves - known if isinstance(leaf, nn.Parameter))

    def _checked(self, loss: object) -> Tensor:
        if not (isinstance(loss, Tensor) and loss.dim() == 0 and loss.requires_grad):
            raise PluginError(f"The defense {self._defense_name!r} must return one differentiable loss.")
        return loss
