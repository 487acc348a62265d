"""Finding what a user wrote in a grid, a profile or `--set` that would change nothing."""

from collections.abc import Iterator, Sequence

from robustbench_nas.core.errors import InputError, suggest
from robustbench_nas.grids.reading import Layer, flattened
from robustbench_nas.grids.schema import Block

_NAMED_PARTS = {"setups": "setup", "tables": "table", "rows": "row"}


def check_parts_exist(changes: Layer, original: Layer, source: str) -> None:
    for key, part in _NAMED_PARTS.items():
        known = original.get(key, {})
        for name, inner in changes.get(key, {}).items():
            if name not in known:
                raise InputError(f"{source}: there is no {part} {name!r} to change. {suggest(name, known)}")
            check_parts_exist(inner, known[name], source)


def unused_aliases(layer: Layer, blocks: Sequence[Block]) -> list[str]:
    """Returns a sentence for each alias in `layer` that no block uses."""
    used: dict[str, set[str]] = {}
    for block in blocks:
        for kind, names in block.names_used().items():
            used.setdefault(kind, set()).update(names)
    return [
        f"no row uses the alias {name!r} among its {kind}. {suggest(name, sorted(used[kind]))}"
        for kind, name in dict.fromkeys(_aliases(layer))
        if name not in used[kind]
    ]


def replaced_keys(written: Layer, resolved: Layer) -> set[str]:
    final = flattened(resolved)
    return {key for key, value in flattened(written).items() if final.get(key) != value}


def _aliases(layer: Layer) -> Iterator[tuple[str, str]]:
    for kind, aliases in layer.get("aliases", {}).items():
        yield from ((kind, name) for name in aliases)
    for key in _NAMED_PARTS:
        for inner in layer.get(key, {}).values():
            yield from _aliases(inner)
