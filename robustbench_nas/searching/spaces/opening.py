"""Opening a space, and holding a plugin to its contract."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from robustbench_nas.core.component import Component
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError, PluginError
from robustbench_nas.core.genotype import PAPER_OPS, SpaceGenotype
from robustbench_nas.models.genotype_networks import blamed_on
from robustbench_nas.plugins.components import create
from robustbench_nas.plugins.objects import label
from robustbench_nas.searching.settings import SearchSettings
from robustbench_nas.searching.spaces.base import SearchSpace
from robustbench_nas.searching.spaces.cells import CellSpace


def open_space(component: Component | None, settings: SearchSettings, info: DataInfo) -> SearchSpace:
    """None stands for the paper's cells, which `settings` describe."""
    if component is None:
        return CellSpace(settings)
    with blamed_on(component):
        plugin = create("spaces", component, info)
        if settings.ops != PAPER_OPS:
            if not hasattr(plugin, "add_ops"):
                raise InputError(
                    f"The space {label(component.name)!r} takes no ops. Leave search.more_ops out."
                )
            plugin.add_ops(settings.ops)
        return as_search_space(plugin, component)


def as_search_space(plugin: Any, component: Component) -> SearchSpace:
    return plugin if isinstance(plugin, SearchSpace) else _PluginSpace(plugin, component)


class _PluginSpace(SearchSpace):
    kind = SpaceGenotype

    def __init__(self, plugin: Any, component: Component) -> None:
        self._plugin, self._component = plugin, component
        decisions = getattr(plugin, "decisions", None)
        if not (isinstance(decisions, Mapping) and decisions):
            raise self._broken("`decisions` must be a dict from each decision's name to its options")
        for name, options in decisions.items():
            if not isinstance(options, Sequence) or isinstance(options, str) or not options:
                raise self._broken(f"the options of {name!r} must be a list, not {reprlib.repr(options)}")
        if not callable(getattr(plugin, "network", None)):
            raise self._broken("it has no method network(values)")
        self._decisions = self._as_json(
            {name: list(options) for name, options in decisions.items()}, "decisions"
        )
        self.choices = tuple(map(len, self._decisions.values()))
        self.names = [
            (name, [one if isinstance(one, str) else json.dumps(one) for one in options])
            for name, options in self._decisions.items()
        ]

    def genotype(self, choice: Sequence[int], seed: int) -> SpaceGenotype:
        pairs = zip(self._decisions.items(), choice, strict=True)
        chosen = self._as_json({name: options[index] for (name, options), index in pairs}, "decisions")
        with blamed_on(self._component):
            values = self._plugin.genotype(chosen) if hasattr(self._plugin, "genotype") else chosen
        return SpaceGenotype(space=self._component, values=self._as_json(values, "genotype"))

    def _as_json(self, values: Any, what: str) -> dict[str, Any]:
        try:
            return dict(json.loads(json.dumps(values, allow_nan=False)).items())
        except (TypeError, ValueError, AttributeError):
            raise self._broken(
                f"its {what} must be a dict of numbers, texts and lists, not {reprlib.repr(values)}"
            ) from None

    def _broken(self, fault: str) -> PluginError:
        return PluginError(f"The space {label(self._component.name)!r} broke its contract: {fault}.")
