"""Choosing the search space of the rows that name none."""

from collections.abc import Iterator, Mapping

from robustbench_nas.core.errors import InputError
from robustbench_nas.grids.schema import Block
from robustbench_nas.plugins.objects import label
from robustbench_nas.plugins.options import PluginRef
from robustbench_nas.searching.settings import CELL_KEYS, DEFAULT_SPACE, PAPERS_STRATEGIES, SHARED_WEIGHTS

_PAPERS_SPACE = "edges"
_HINT = f'Set search.space to "{_PAPERS_SPACE}" for the paper\'s cells, or to another space.'


def with_default_spaces(blocks: Mapping[str, Block]) -> dict[str, Block]:
    """Gives each block that names no space that of its strategies. The keys are the blocks' places.

    Strategies that would search different spaces are refused, since their rows would seem to compare them.
    """
    resolved, searchers = dict(blocks), dict[str, str]()
    for place, block in blocks.items():
        if not block.strategies or "space" in block.search.model_fields_set:
            continue
        for name in block.strategies:
            searchers.setdefault(space := _space_of(name, block), label(name))
        if len(searchers) > 1:
            found = " and ".join(f"{name} searches {space}" for space, name in searchers.items())
            raise InputError(f"{place}: by default, {found}. {_HINT}")
        if space != _PAPERS_SPACE and (key := next(_keys_of_cells(block), None)):
            raise InputError(
                f"{place}: {key} does not fit {space}, which {label(name)} searches by default. {_HINT}"
            )
        resolved[place] = block.model_copy(
            update={"search": block.search.model_copy(update={"space": space})}
        )
    return resolved


def _space_of(strategy: str, block: Block) -> str:
    name = PluginRef.parse(block.aliases.strategies.get(strategy, strategy)).name
    return DEFAULT_SPACE if block.chooses and name not in PAPERS_STRATEGIES else _PAPERS_SPACE


def _keys_of_cells(block: Block) -> Iterator[str]:
    yield from (f"search.{key}" for key in CELL_KEYS if key in block.search.model_fields_set)
    yield from (f"network.{key}" for key in sorted(block.network.model_fields_set))
    if PluginRef.parse(block.search.scorer or "").name == SHARED_WEIGHTS:
        yield f"the scorer {SHARED_WEIGHTS}"
