"""A grid with its profile and overrides applied: tables made of fully settled blocks."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from robustbench_nas.core.errors import InputError, first_reason, suggest
from robustbench_nas.core.manifest import TABLE_NAME, SweepPoint
from robustbench_nas.core.shipped import published_table
from robustbench_nas.core.values import digest
from robustbench_nas.runner.grid_changes import check_aliases_exist, check_parts_exist, replaced_keys
from robustbench_nas.runner.grid_file import (
    Layer,
    extended,
    find_grid,
    merged,
    parse_grid,
    read_grid_text,
    read_overrides,
)
from robustbench_nas.runner.grid_schema import Block, GridHead, TableHead
from robustbench_nas.runner.sweep import substituted

Model = TypeVar("Model", bound=BaseModel)
MAX_SWEPT_ROWS = 2000
_ONLY_TABLE = "table"
_REPORT_FILES = ("index", "leaderboard", "results")


@dataclass(frozen=True)
class GridTable:
    name: str
    head: TableHead
    blocks: dict[str, Block]
    """By the place in the file that errors should name."""
    points: dict[str, SweepPoint]
    """Where each block of a sweep stands in it."""
    replaced: frozenset[str]
    """The file's own keys that lose to a profile that it inherits."""


@dataclass(frozen=True)
class Grid:
    name: str
    folder: Path
    """What the grid's relative paths start from."""
    profile: str | None
    smaller_profiles: tuple[str, ...]
    """Those that the file lists after this one."""
    seeds: int
    reduced: str | None
    digest: str
    text: str | None
    tables: tuple[GridTable, ...]

    def only(self, names: Sequence[str]) -> tuple[GridTable, ...]:
        known = [table.name for table in self.tables]
        for name in names:
            if name not in known:
                raise InputError(f"The grid {self.name} has no table {name!r}. {suggest(name, known)}")
        return tuple(table for table in self.tables if not names or table.name in names)


def load_grid(
    name: str, profile: str | None = None, settings: Sequence[str] = (), seeds: int | None = None
) -> Grid:
    path = find_grid(name)
    text = read_grid_text(path)
    return settle_grid(parse_grid(text, path), path, profile, settings, seeds, text)


def settle_grid(
    own: Layer,
    path: Path,
    profile: str | None,
    settings: Sequence[str],
    seeds: int | None,
    text: str | None = None,
) -> Grid:
    document = extended(own, path)
    profiles = document.get("profiles", {})
    profile = profile or _validated(GridHead, document, path.name).default_profile
    if profile is not None and profile not in profiles:
        raise InputError(f"{path.name} has no profile {profile!r}. {suggest(profile, profiles)}")
    layers = [document, profiles.get(profile, {}), read_overrides(settings)]
    whole = merged(*layers, {} if seeds is None else {"seeds": seeds})
    changes = {f"{path.name}, profile {profile}": layers[1], "--set": layers[2]}
    for source, layer in changes.items():
        check_parts_exist(layer, document, source)
    head = _validated(GridHead, whole, path.name)
    written = [own, own.get("profiles", {}).get(profile, {}), layers[2]]
    tables = tuple(
        _table(name, layers, written, whole, path.name) for name in whole.get("tables") or [_ONLY_TABLE]
    )
    if len({table.name.lower() for table in tables}) < len(tables):
        raise InputError(
            f"{path.name}: tables' names become file names, so they must differ in more than case."
        )
    used = {name for table in tables for block in table.blocks.values() for name in block.names_used()}
    for source, layer in changes.items():
        check_aliases_exist(layer, document, used, source)
    notes = [head.reduced, f"Changed from the grid: {', '.join(settings)}." if settings else None]
    return Grid(
        name=path.stem,
        folder=path.parent.resolve(),
        profile=profile,
        smaller_profiles=tuple(profiles)[list(profiles).index(profile) + 1 if profile else 0 :],
        seeds=head.seeds,
        reduced=" ".join(filter(None, notes)) or None,
        digest=digest(repr([*layers, head.seeds])),
        text=text,
        tables=tables,
    )


def _table(
    name: str, layers: Sequence[Layer], written: Sequence[Layer], whole: Layer, source: str
) -> GridTable:
    table = whole.get("tables", {}).get(name, {})
    where = f"{source}, [tables.{name}]" if whole.get("tables") else source
    if not re.fullmatch(TABLE_NAME, name) or name.lower() in _REPORT_FILES:
        raise InputError(
            f"{where}: a table's name becomes a file name. Use letters, digits, - and _, "
            f"and none of {', '.join(_REPORT_FILES)}."
        )
    head = _validated(TableHead, table, where)
    if head.published is not None:
        _check_published(head.published, head.layout, where)
    if head.sweep and head.layout == "cross":
        raise InputError(f"{where}: a cross table has no place for a sweep.")
    if len(head.sweep) * len(table.get("rows", ())) > MAX_SWEPT_ROWS:
        raise InputError(f"{where}: rows times sweep values may be at most {MAX_SWEPT_ROWS:,}.")
    blocks, points, replaced = {}, {}, set[str]()
    for row in table.get("rows") or [None]:
        place = where if row is None else f"{source}, [tables.{name}.rows.{row}]"
        setup = _block_values(layers, None, name, row).get("setup")
        if setup is not None and str(setup) not in (setups := whole.get("setups", {})):
            raise InputError(f"{place}: there is no setup {setup!r}. {suggest(str(setup), setups)}")
        values = _block_values(layers, setup, name, row)
        replaced.update(replaced_keys(_block_values(written, setup, name, row), values))
        if not head.sweep:
            blocks[place] = _validated(Block, values, place)
        for x in head.sweep:
            at = f"{place} at {x!r}"
            blocks[at] = _validated(Block, substituted(values, x), at)
            points[at] = SweepPoint(name=head.sweep_name, value=x)
    return GridTable(name, head, blocks, points, frozenset(replaced))


def _check_published(name: str, layout: str, where: str) -> None:
    try:
        figures = published_table(name)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    fitting = "attacks" if "clean" in figures["rows"][0] else "time"
    if layout != fitting:
        raise InputError(f"{where}: the published figures {name!r} fit only the layout {fitting!r}.")


def _block_values(layers: Sequence[Layer], setup: str | None, table_name: str, row: str | None) -> Layer:
    values = merged(*(part for layer in layers for part in _parts(layer, setup, table_name, row)))
    return {key: value for key, value in values.items() if key in Block.model_fields}


def _parts(layer: Layer, setup: str | None, table_name: str, row: str | None) -> list[Layer]:
    """What one layer says about one block, from the most general to the most particular."""
    table = layer.get("tables", {}).get(table_name, {})
    return [layer, layer.get("setups", {}).get(setup, {}), table, table.get("rows", {}).get(row, {})]


def _validated(model: type[Model], values: Layer, where: str) -> Model:
    try:
        return model.model_validate({key: values[key] for key in values if key in model.model_fields})
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(part for part in first["loc"] if isinstance(part, str))
        if first["type"] == "missing":
            raise InputError(f"{where}: the key {key!r} is required.") from None
        given = "" if isinstance(first["input"], dict) else f" = {first['input']!r}"
        raise InputError(f"{where}: {key}{given}: {first_reason(error)}.") from None
