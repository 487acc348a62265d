"""Which plugins exist. Nothing is imported until a plugin is used."""

import tomllib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal, get_args

from robustbench_nas.core.errors import InputError, suggest
from robustbench_nas.core.shipped import shipped

Kind = Literal["ops", "strategies", "defenses", "attacks", "models", "datasets"]
KINDS: tuple[Kind, ...] = get_args(Kind)
BUILT_IN = "rbnas"


def singular(kind: Kind) -> str:
    return "strategy" if kind == "strategies" else kind.removesuffix("s")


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


@cache
def available(kind: Kind) -> dict[str, list[Plugin]]:
    """Every provider of every name."""
    group = f"rbnas.{kind}"
    manifest = tomllib.loads((shipped("registry") / "builtins.toml").read_text(encoding="utf-8"))
    found = defaultdict(list)
    for name, target in manifest["project"]["entry-points"][group].items():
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
