"""The optimisers that `optimizer` names. The trainer sets the rate of every group before each step."""

from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Adam, Optimizer

from robustbench_nas.runtime.precision import uses_bf16
from robustbench_nas.runtime.torch_internals import is_batch_norm
from robustbench_nas.training.muon import Muon
from robustbench_nas.training.settings import LoopSettings

Groups = list[dict[str, Any]]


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
    if settings.optimizer == "muon":
        return _muon(groups, settings, device, keeps_scales)
    return (_sgd if settings.optimizer == "sgd" else _adam)(groups, settings, device)


def _decay_groups(model: nn.Module, settings: LoopSettings) -> Groups:
    if settings.decay_batch_norm:
        return [{"params": list(model.parameters())}]
    norms = filter(is_batch_norm, model.modules())
    exempt = {parameter for layer in norms for parameter in layer.parameters()}
    return [
        {"params": [parameter for parameter in model.parameters() if parameter not in exempt]},
        {"params": [parameter for parameter in model.parameters() if parameter in exempt], "weight_decay": 0},
    ]


def _sgd(groups: Groups, settings: LoopSettings, device: torch.device) -> Optimizer:
    sgd = SGD(
        groups,
        settings.lr,
        settings.momentum,
        weight_decay=settings.weight_decay,
        nesterov=settings.nesterov and settings.momentum > 0,
        fused=(settings.fused and device.type == "cuda") or None,
    )
    # The fused step fails if only some parameters have momentum yet, as happens in a search.
    for group in groups:
        for parameter in group["params"]:
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd


def _adam(groups: Groups, settings: LoopSettings, device: torch.device) -> Optimizer:
    return Adam(
        groups,
        lr=settings.lr,
        betas=(settings.momentum, 0.999),
        weight_decay=settings.weight_decay,
        fused=_fuses(groups, settings, device),
    )


def _muon(groups: Groups, settings: LoopSettings, device: torch.device, keeps_scales: bool) -> Optimizer:
    return Muon(
        groups,
        momentum=settings.momentum,
        weight_decay=settings.weight_decay,
        keeps_scales=keeps_scales,
        dtype=torch.bfloat16 if uses_bf16(settings.precision, device) else torch.float32,
        fused=_fuses(groups, settings, device),
    )


def _fuses(groups: Groups, settings: LoopSettings, device: torch.device) -> bool | None:
    is_real = all(weight.is_floating_point() for group in groups for weight in group["params"])
    return (is_real and (device.type == "cpu" or (settings.fused and device.type == "cuda"))) or None
