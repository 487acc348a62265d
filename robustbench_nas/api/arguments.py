"""Turning a Python call's arguments into the values that a grid file would hold."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from rich.console import Console

from robustbench_nas.core.errors import InputError, explaining_full_disk, suggest
from robustbench_nas.core.paths import PathLike, user_path
from robustbench_nas.data.in_memory import in_memory
from robustbench_nas.execution.options import Execution, SlurmOptions
from robustbench_nas.plugins.objects import is_repeatable, label, name_of, named
from robustbench_nas.plugins.registry import KINDS, Kind

if TYPE_CHECKING:  # An evaluation in memory needs neither, and they are slow to import.
    from robustbench_nas.api.runs import Run
    from robustbench_nas.grids.reading import Layer

_KIND_OF_KEY = {key: kind for kind, about in KINDS.items() for key in about.keys}
_NAMED_BY_THE_USER = ("tables", "rows", "setups", "profiles")
# A genotype names its ops or its space, and may be built long after the search that found it.
_in_genotypes: list[str] = []


class Arguments:
    """Names the objects among the arguments. They can be found by those names while this is kept."""

    def __init__(self, *, lone_split: str, fingerprints: bool = True) -> None:
        self._lone_split, self._fingerprints = lone_split, fingerprints
        self._names: dict[tuple[Kind, int], tuple[str, Any]] = {}
        self._namesakes: Counter[str] = Counter()

    @property
    def objects(self) -> list[str]:
        return [name for name, _ in self._names.values()]

    def layer(self, keys: Any, what: str) -> Layer:
        if not isinstance(keys, Mapping):
            raise InputError(f"{what} must be a dict of grid keys, not {keys!r:.60}.")
        return self._plain(keys, ())

    def names(self, kind: Kind, plugins: Iterable[Any]) -> list[str]:
        """Names a list of plugins. An object gets a number if its name is taken, as in `pgd_2`."""
        plugins = list(plugins)
        texts = {plugin for plugin in plugins if isinstance(plugin, str)}
        self._namesakes |= Counter(texts & {name_of(plugin) for plugin in plugins})
        return [self._name(kind, plugin) for plugin in plugins]

    def changes(self, given: Mapping[str, Any] | None) -> Layer:
        """Converts the argument `set`, whose keys stay dotted."""
        return self.layer({} if given is None else given, "set")

    def execution(
        self, device: object, data_dir: PathLike | None, workers: int | None, slurm: Mapping[str, Any] | None
    ) -> Execution:
        if self.objects and (slurm is not None or workers not in (None, 1)):
            raise InputError(
                f"The object {label(self.objects[0])} exists only in this process, so other workers cannot "
                "use it. Leave workers and slurm out, or put it in a file and name it as file.py:name."
            )
        known = [field.name for field in fields(SlurmOptions)]
        if unknown := [name for name in slurm or () if name not in known]:
            raise InputError(f"slurm has no key {unknown[0]!r}. {suggest(unknown[0], known)}")
        return Execution(
            device=str(device),
            data_dir=None if data_dir is None else user_path(data_dir).absolute(),
            workers=1 if self.objects else workers,
            slurm=None if slurm is None else SlurmOptions(**slurm),
        )

    def check_stays_here(self, run: Run) -> None:
        if self.objects and run.plan.processes:
            raise InputError(
                f"The object {label(self.objects[0])} exists only in this process, so a training cannot have "
                "several. Leave processes out, or put it in a file and name it as file.py:name."
            )

    @contextmanager
    def calling(self, progress: bool, *, stored: bool) -> Iterator[Console]:
        """Gives the console for progress. A stage in this process sets the thread count, which is undone."""
        for name in self.objects:
            if stored and not is_repeatable(name):
                message = f"{label(name)} cannot be fingerprinted, so no later call will reuse its results."
                warnings.warn(message, stacklevel=4)
        threads = torch.get_num_threads()
        try:
            with explaining_full_disk(), torch.inference_mode(False), torch.enable_grad():
                yield Console(markup=False, highlight=False, emoji=False, stderr=True, quiet=not progress)
        finally:
            torch.set_num_threads(threads)

    def _plain(self, value: Any, path: tuple[str, ...]) -> Any:
        kind = _kind_at(path)
        if isinstance(value, str | os.PathLike):
            return os.fspath(value)
        if kind not in ("datasets", "recipes"):
            if isinstance(value, Mapping):
                inner = {str(key): item for key, item in value.items() if item is not None}
                return {key: self._plain(item, (*path, *key.split("."))) for key, item in inner.items()}
            if isinstance(value, list | tuple | range | np.ndarray):
                return self.names(kind, value) if kind else [self._plain(item, path) for item in value]
        if kind:
            return self._name(kind, value)
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, bool | int | float):
            return value
        raise InputError(f"{'.'.join(path)} takes a number, a text or a list, not {value!r:.60}.")

    def _name(self, kind: Kind, value: Any) -> str:
        if isinstance(value, str | os.PathLike):
            return os.fspath(value)
        if (kind, id(value)) not in self._names:
            plugin = in_memory(value, self._lone_split) if kind == "datasets" else value
            self._namesakes[name_of(plugin)] += 1
            name = named(kind, plugin, stored=self._fingerprints, number=self._namesakes[name_of(plugin)])
            self._names[kind, id(value)] = name, value
            _in_genotypes.extend([name] * (kind in ("ops", "spaces")))
        return self._names[kind, id(value)][0]


def _kind_at(path: tuple[str, ...]) -> Kind | None:
    """Returns the kind of plugin that the key at `path` names."""
    if "candidates" in path[-3:-1]:
        return None
    if "aliases" in path:
        rest = path[path.index("aliases") + 1 :]
        return _KIND_OF_KEY.get(rest[0]) if len(rest) > 1 else None
    is_a_name = len(path) > 1 and path[-2] in _NAMED_BY_THE_USER
    return None if is_a_name or not path else _KIND_OF_KEY.get(path[-1])
