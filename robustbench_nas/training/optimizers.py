"""The optimisers that `optimizer` names. The trainer sets the rate of every group before each step."""

from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Adam, Optimizer

from robustbench_nas.runtime.precision import uses_bf16
from robustbench_nas.runtime.torch_internals import is_batch_norm
from robustbench_nas.training.muon import Muon
from robustbench_nas.training.settings import LoopSettings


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
    weights = [weight for group in groups for weight in group["params"]]
    fused_on_cuda = settings.fused and device.type == "cuda"
    if settings.optimizer == "sgd":
        sgd = SGD(
            groups,
            settings.lr,
            settings.momentum,
            weight_decay=settings.weight_decay,
            nesterov=settings.nesterov and settings.momentum > 0,
            fused=fused_on_cuda or None,
        )
        # The fused step fails if only some parameters have momentum yet, as happens in a search.
        for weight in weights:
            sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return sgd
    is_real = all(weight.is_floating_point() for weight in weights)
    fused = (is_real and (device.type == "cpu" or fused_on_cuda)) or None
    if settings.optimizer == "adam":
        betas = (settings.momentum, 0.999)
        return Adam(groups, settings.lr, betas, weight_decay=settings.weight_decay, fused=fused)
    return Muon(
        groups,
        momentum=settings.momentum,
        weight_decay=settings.weight_decay,
        keeps_scales=keeps_scales,
        dtype=torch.bfloat16 if uses_bf16(settings.precision, device) else torch.float32,
        fused=fused,
    )


def _decay_groups(model: nn.Module, settings: LoopSettings) -> list[dict[str, Any]]:
    if settings.decay_batch_norm:
        return [{"params": list(model.parameters())}]
    norms = filter(is_batch_norm, model.modules())
    exempt = {parameter for layer in norms for parameter in layer.parameters()}
    return [
        {"params": [parameter for parameter in model.parameters() if parameter not in exempt]},
        {"params": [parameter for parameter in model.parameters() if parameter in exempt], "weight_decay": 0},
    ]
