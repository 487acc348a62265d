"""Defenses that change the model itself, such as by preprocessing its input."""

from typing import Any

from torch import nn

from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import PluginError
from robustbench_nas.core.values import derive_seed
from robustbench_nas.plugins.components import create
from robustbench_nas.runtime.seeding import seeded_globals


def defended(model: nn.Module, defense: Component | None, *, seed: int = 0) -> nn.Module:
    """`model` inside the defense's wrapper, if it has one."""
    return model if defense is None else with_wrapper(model, defense, seed=seed)[0]


def with_wrapper(model: nn.Module, defense: Component, *, seed: int) -> tuple[nn.Module, Any]:
    """That module, and the instance of the defense that made it, or None."""
    with seeded_globals(derive_seed(seed, "wrapper")):
        plugin = create("defenses", defense)
        if not hasattr(plugin, "wrap"):
            return model, None
        wrapped = plugin.wrap(model)
    if not isinstance(wrapped, nn.Module):
        raise PluginError(f"In the defense {defense.name!r}, wrap(model) must return a torch.nn.Module.")
    return wrapped, plugin


def wraps(defense: Component) -> bool:
    with seeded_globals(0):
        return hasattr(create("defenses", defense), "wrap")
