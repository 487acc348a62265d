"""Finding what a user wrote in a grid, a profile or `--set` that would change nothing."""

from collections.abc import Collection, Iterator

from robustbench_nas.core.errors import InputError, suggest
from robustbench_nas.plugins.registry import KINDS, available
from robustbench_nas.runner.grid_file import Layer

_NAMED_PARTS = {"setups": "setup", "tables": "table", "rows": "row"}


def check_parts_exist(changes: Layer, original: Layer, source: str) -> None:
    for key, part in _NAMED_PARTS.items():
        known = original.get(key, {})
        for name, inner in changes.get(key, {}).items():
            if name not in known:
                raise InputError(f"{source}: there is no {part} {name!r} to change. {suggest(name, known)}")
            check_parts_exist(inner, known[name], source)


def check_aliases_exist(changes: Layer, document: Layer, used: Collection[str], source: str) -> None:
    known = {*used, *_aliases(document), *(name for kind in KINDS for name in available(kind))}
    for name in _aliases(changes):
        if name not in known:
            raise InputError(f"{source}: no row uses the alias {name!r}. {suggest(name, used)}")


def replaced_keys(written: Layer, settled: Layer) -> Iterator[str]:
    for key, value in written.items():
        if isinstance(value, dict) and isinstance(settled.get(key), dict):
            yield from (f"{key}.{inner}" for inner in replaced_keys(value, settled[key]))
        elif value != settled.get(key):
            yield key


def _aliases(layer: Layer) -> Iterator[str]:
    for aliases in layer.get("aliases", {}).values():
        yield from aliases
    for key in _NAMED_PARTS:
        for inner in layer.get(key, {}).values():
            yield from _aliases(inner)
