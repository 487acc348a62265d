"""Which plugins exist. Nothing is imported until a plugin is used."""

import sys
import tomllib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.metadata import EntryPoint, entry_points
from types import ModuleType
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

from robustbench_nas.core.component import Component, UsedFile
from robustbench_nas.core.errors import InputError, suggest
from robustbench_nas.core.shipped import shipped
from robustbench_nas.plugins.imports import is_users, module_files, ordinary_module, reachable_files
from robustbench_nas.plugins.user_files import used_files

Kind = Literal[
    "ops",
    "strategies",
    "spaces",
    "scorers",
    "defenses",
    "attacks",
    "threats",
    "measurements",
    "models",
    "datasets",
    "recipes",
]


class KindOfPlugin(NamedTuple):
    singular: str
    keys: tuple[str, ...]
    """The grid keys that name such plugins."""
    supplied: int = 0
    """How many arguments rbnas passes to its factory."""
    returns: str = ""
    """What it gives for a batch, if it is called with `(model, x, y, threat, generator)`."""


KINDS: dict[Kind, KindOfPlugin] = {
    "ops": KindOfPlugin("op", ("ops", "more_ops"), 2),
    "strategies": KindOfPlugin("strategy", ("strategies",), 3),
    "spaces": KindOfPlugin("space", ("space",), 1),
    "scorers": KindOfPlugin("scorer", ("scorer",), returns="a score"),
    "defenses": KindOfPlugin("defense", ("defenses", "defense"), returns="one loss"),
    "attacks": KindOfPlugin("attack", ("attacks", "ranking_attack"), returns="the attacked images"),
    "threats": KindOfPlugin("threat", ("norm", "test_norm")),
    "measurements": KindOfPlugin("measurement", ("measurements",), returns="a value for each image"),
    "models": KindOfPlugin("model", ("models", "transfer_from", "stand_in"), 1),
    "datasets": KindOfPlugin("dataset", ("dataset",), 1),
    "recipes": KindOfPlugin("recipe", ("recipe",)),
}
BUILT_IN = "rbnas"
_imported_from: WeakKeyDictionary[ModuleType, tuple[UsedFile, ...]] = WeakKeyDictionary()


def singular(kind: Kind) -> str:
    return KINDS[kind].singular


@dataclass(frozen=True)
class Plugin:
    kind: Kind
    entry_point: EntryPoint
    provider: str
    provider_version: str | None = None

    def load(self) -> Callable[..., Any]:
        try:
            return self.entry_point.load()
        except Exception as error:
            raise InputError(
                f"The {singular(self.kind)} {self.entry_point.name!r} from {self.provider} "
                f"failed to load: {type(error).__name__}: {error}"
            ) from error

    def component(self) -> Component:
        """The plugin without options. Another package's is tied to its code, whatever its version says."""
        version = str(getattr(self.load(), "version", 1))
        if self.provider_version is None:
            return Component(name=self.entry_point.name, version=version)
        version = f"{self.provider} {self.provider_version} {version}"
        return Component(name=self.entry_point.name, version=version, uses=self._code())

    def _code(self) -> tuple[UsedFile, ...]:
        module, distribution = self.entry_point.module, self.entry_point.dist
        files = distribution and distribution.files
        own = {module.partition(".")[0], *(file.parts[0].removesuffix(".py") for file in files or ())}

        def find_module(name: str) -> ModuleSpec | None:
            spec = ordinary_module(name)
            return spec if spec and (name in own or is_users(spec)) else None

        code = used_files(reachable_files(module_files(module, find_module), find_module))
        if _imported_from.setdefault(sys.modules[module], code) != code:
            raise InputError(f"The code of {self.provider} changed after Python imported it. Restart Python.")
        return code


@cache
def available(kind: Kind) -> dict[str, list[Plugin]]:
    """Every provider of every name."""
    group = f"rbnas.{kind}"
    manifest = tomllib.loads((shipped("registry") / "builtins.toml").read_text(encoding="utf-8"))
    found = defaultdict(list)
    for name, target in manifest["project"]["entry-points"].get(group, {}).items():
        found[name].append(Plugin(kind, EntryPoint(name, target, group), BUILT_IN))
    for point in entry_points(group=group):
        assert point.dist is not None
        found[point.name].append(Plugin(kind, point, point.dist.name, point.dist.version))
    return dict(found)


def find(kind: Kind, name: str) -> Plugin:
    providers = available(kind).get(name)
    if not providers:
        raise InputError(f"Unknown {singular(kind)} {name!r}. {suggest(name, available(kind))}")
    if len(providers) > 1:
        names = " and ".join(plugin.provider for plugin in providers)
        raise InputError(
            f"The {singular(kind)} {name!r} is provided by both {names}. Rename or uninstall one."
        )
    return providers[0]
