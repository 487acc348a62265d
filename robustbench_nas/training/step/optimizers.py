"""The optimisers that `optimizer` names. Their learning rate is a tensor, which is set before each step."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from robustbench_nas.runtime.precision import uses_bf16
from robustbench_nas.runtime.torch_internals import add_all, is_batch_norm, products, scale_all
from robustbench_nas.training.settings import LoopSettings
from robustbench_nas.training.step.muon import Muon

_MOMENTUM_SWING = 0.1


class SGD(Optimizer):
    """It makes the update of torch's SGD, but its rate and its momentum may be tensors on the device."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                gradients, velocities = (
                    [weight.grad for weight in weights],
                    list(map(self._velocity, weights)),
                )
                add_all(gradients, weights, group["weight_decay"])
                scale_all(velocities, group["momentum"])
                add_all(velocities, gradients)
                if group["nesterov"]:
                    add_all(gradients, products(velocities, group["momentum"]))
                add_all(weights, products(gradients if group["nesterov"] else velocities, group["lr"]), -1)

    def _velocity(self, weight: Tensor) -> Tensor:
        if not (state := self.state[weight]):
            state["momentum_buffer"] = torch.zeros_like(weight)
        return state["momentum_buffer"]


def set_rate(optimizer: Optimizer, rate: Tensor, settings: LoopSettings) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate * group["lr_factor"] if "lr_factor" in group else rate
        if settings.cycle_momentum and isinstance(optimizer, SGD):
            swing = min(_MOMENTUM_SWING, settings.momentum, 2 * (1 - settings.momentum))
            group["momentum"] = settings.momentum + swing * (0.5 - rate / settings.lr)


def load_moments(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Load the state of each weight. The options stay, since they may have been saved on another device."""
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state["state"]})


def make_optimizer(
    model: nn.Module,
    others: list[nn.Parameter],
    settings: LoopSettings,
    device: torch.device,
    keeps_scales: bool,
) -> Optimizer:
    """`others` are the defense's parameters, which may be of any kind, and so get no decay."""
    groups = _decay_groups(model, settings)
    if others:
        groups.append({"params": others, "weight_decay": 0, "plain": True})
    if settings.optimizer == "sgd":
        return SGD(groups, settings.model_dump(include={"lr", "momentum", "weight_decay", "nesterov"}))
    is_real = all(weight.is_floating_point() for group in groups for weight in group["params"])
    fused = is_real and (settings.fused or device.type != "cuda")
    # Either option keeps the count of steps on the device, and takes a tensor for the rate.
    options: dict[str, Any] = {"fused": fused or None, "capturable": device.type == "cuda"}
    options["weight_decay"] = settings.weight_decay
    if settings.optimizer == "adam":
        return Adam(groups, settings.lr, (settings.momentum, 0.999), **options)
    dtype = torch.bfloat16 if uses_bf16(settings.precision, device) else torch.float32
    return Muon(groups, momentum=settings.momentum, keeps_scales=keeps_scales, dtype=dtype, **options)


def _decay_groups(model: nn.Module, settings: LoopSettings) -> list[dict[str, Any]]:
    if settings.decay_batch_norm:
        return [{"params": list(model.parameters())}]
    norms = filter(is_batch_norm, model.modules())
    exempt = {parameter for layer in norms for parameter in layer.parameters()}
    return [
        {"params": [parameter for parameter in model.parameters() if parameter not in exempt]},
        {"params": [parameter for parameter in model.parameters() if parameter in exempt], "weight_decay": 0},
    ]
