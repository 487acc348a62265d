from importlib.metadata import EntryPoint

import torch
from torch import nn

from robustbench_nas.core.genotype import NetworkSize
from robustbench_nas.data.built_in.digits import Digits
from robustbench_nas.models.building import build_model, resolve_model
from robustbench_nas.plugins.registry import Plugin, available


def register(monkeypatch, kind, name, factory):
    """Make a function of a test module a plugin for one test."""
    point = EntryPoint(name, f"{factory.__module__}:{factory.__name__}", f"rbnas.{kind}")
    monkeypatch.setitem(available(kind), name, [Plugin(kind, point, "tests")])


@torch.no_grad()
def disturbed(model):
    """The model with batch norms that are not the identity, nor zero, so that every path shows."""
    generator = torch.Generator().manual_seed(0)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            for values in (module.weight, module.running_var):
                values.uniform_(0.5, 1.0, generator=generator)
            for values in (module.bias, module.running_mean):
                values.uniform_(-0.2, 0.2, generator=generator)
    return model


def built(name, info=Digits.info, seed=0):
    return build_model(resolve_model(name, NetworkSize()), info, seed=seed)
