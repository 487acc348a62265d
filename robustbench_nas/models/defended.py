"""Defenses that change the model itself, such as by preprocessing its input."""

from torch import nn

from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import PluginError
from robustbench_nas.core.values import derive_seed
from robustbench_nas.plugins.components import create
from robustbench_nas.runtime.seeding import seeded_globals


def defended(model: nn.Module, defense: Component | None, *, seed: int = 0) -> nn.Module:
    """`model` inside the defense's wrapper, if it has one."""
    if defense is None:
        return model
    with seeded_globals(derive_seed(seed, "wrapper")):
        plugin = create("defenses", defense)
        wrapped = plugin.wrap(model) if hasattr(plugin, "wrap") else model
    if not isinstance(wrapped, nn.Module):
        raise PluginError(f"In the defense {defense.name!r}, wrap(model) must return a torch.nn.Module.")
    return wrapped


def wraps(defense: Component) -> bool:
    with seeded_globals(0):
        return hasattr(create("defenses", defense), "wrap")
