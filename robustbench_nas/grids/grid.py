"""A grid with its profile and overrides applied: tables made of fully resolved blocks."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from robustbench_nas.core.errors import InputError, first_reason, suggest
from robustbench_nas.core.manifest import TABLE_NAME, SweepPoint
from robustbench_nas.core.published import Published
from robustbench_nas.core.shipped import built_in_grids
from robustbench_nas.core.values import digest
from robustbench_nas.grids.changes import check_parts_exist, replaced_keys, unused_aliases
from robustbench_nas.grids.effects import IdleKey, KeyEffects, LoneStage
from robustbench_nas.grids.quoting import quoted_rows
from robustbench_nas.grids.reading import (
    Document,
    Layer,
    extended,
    flattened,
    merged,
    read_grid,
    read_overrides,
)
from robustbench_nas.grids.recipes import with_recipe
from robustbench_nas.grids.schema import Block, GridHead, TableHead
from robustbench_nas.grids.spaces import with_default_spaces
from robustbench_nas.grids.sweep import substituted
from robustbench_nas.plugins.objects import without_numbers

Model = TypeVar("Model", bound=BaseModel)
MAX_SWEPT_ROWS = 2000
_ONLY_TABLE = "table"
_CHOOSE_ROWS = ("strategies", "models", "weights", "pretrained")
_REPORT_FILES = ("index", "leaderboard", "results")


@dataclass(frozen=True)
class GridTable:
    name: str
    head: TableHead
    blocks: dict[str, Block]
    """The blocks, by the place in the file that errors should name."""
    points: dict[str, SweepPoint]
    """Where each block of a sweep stands in it."""
    replaced: frozenset[str]
    """The file's own keys that lose to a profile that it inherits."""
    published: Published | None


@dataclass(frozen=True)
class Grid:
    name: str
    folder: Path
    """What the grid's relative paths start from."""
    profile: str | None
    profiles: tuple[str, ...]
    reduced: str | None
    time_budget: float | None
    digest: str
    text: str | None
    tables: tuple[GridTable, ...]
    warnings: tuple[str, ...]
    """The warnings about what the file says to no effect."""
    is_for_cpu: bool
    """Whether it has its profile for want of a GPU."""

    @property
    def smaller_profiles(self) -> tuple[str, ...]:
        """The profiles that the file lists after this one."""
        return self.profiles[self.profiles.index(self.profile) + 1 if self.profile else 0 :]

    def only(self, names: Sequence[str]) -> tuple[GridTable, ...]:
        known = [table.name for table in self.tables]
        for name in names:
            if name not in known:
                raise InputError(f"The grid {self.name} has no table {name!r}. {suggest(name, known)}")
        return tuple(table for table in self.tables if not names or table.name in names)

    @property
    def shortest_training(self) -> float | None:
        """The least `training_time` that sets any row's length."""
        trained = (block for block in _blocks(self.tables) if not (block.is_given or block.has_a_length))
        return min(filter(None, (block.training_time for block in trained)), default=None)

    def threads(self, names: Sequence[str]) -> int:
        """Returns the most that any stage of these tables uses."""
        return max(block.threads for block in _blocks(self.only(names)))


def load_grid(
    name: str,
    profile: str | None = None,
    settings: Sequence[str] = (),
    seeds: int | list[int] | None = None,
    has_gpu: Callable[[], bool] = lambda: True,
) -> Grid:
    """Loads a grid as the command line gives it. Each of `settings` is a KEY=VALUE."""
    return resolve_grid(read_grid(name), profile, read_overrides(settings), seeds, has_gpu=has_gpu)


def resolve_grid(
    source: Document,
    profile: str | None,
    overrides: Layer,
    seeds: int | list[int] | None,
    *,
    lone: LoneStage | None = None,
    has_gpu: Callable[[], bool] = lambda: True,
) -> Grid:
    """Makes the checked blocks that planning takes, for grid files and Python calls alike."""
    own, path, text = source
    document, changed = extended(own, path), _changes_note(overrides)
    profiles = document.get("profiles", {})
    named = _validated(GridHead, document | overrides, path.name)
    # A file's own default is its author's choice, and wins over a profile for the CPU that it inherits.
    has_own_default = "default_profile" in own | overrides and "cpu_profile" not in own | overrides
    is_for_cpu = bool(not profile and named.cpu_profile and not has_own_default and not has_gpu())
    profile = profile or (named.cpu_profile if is_for_cpu else named.default_profile)
    if profile is not None and profile not in profiles:
        raise InputError(f"{path.name} has no profile {profile!r}. {suggest(profile, profiles)}")
    overrides = overrides | ({} if seeds is None else {"seeds": seeds})
    own_profile = own.get("profiles", {}).get(profile, {})
    layers, written = [document, profiles.get(profile, {}), overrides], [own, own_profile, overrides]
    check_parts_exist(layers[1], document, f"{path.name}, profile {profile}")
    check_parts_exist(overrides, document, "--set")
    whole = merged(*layers)
    head = _validated(GridHead, whole, path.name)
    effects = KeyEffects(lone)
    tables = tuple(
        _table(name, layers, written, whole, path, effects) for name in whole.get("tables") or [_ONLY_TABLE]
    )
    blocks = with_default_spaces({place: block for table in tables for place, block in table.blocks.items()})
    tables = tuple(
        replace(table, blocks={place: blocks[place] for place in table.blocks}) for table in tables
    )
    if len({table.name.lower() for table in tables}) < len(tables):
        raise InputError(
            f"{path.name}: tables' names become file names, so they must differ in more than case."
        )
    if unused := unused_aliases(overrides, _blocks(tables)):
        raise InputError(f"--set: {unused[0]}")
    is_users = path not in built_in_grids().values()
    idle = [key for key in effects.idle() if is_users or written[key.layer] is overrides]
    _refuse_idle(idle, written, path)
    notes = [head.reduced]
    if is_users and own_profile and "reduced" in layers[1] and "reduced" not in own_profile:
        # The inherited sentence may no longer hold.
        notes += [f"Changed from that profile: {', '.join(flattened(own_profile))}."]
    identity: list[object] = [*layers[:2], overrides | {"seeds": whole.get("seeds", 1)}]
    if len(seed_lists := sorted({block.seeds for block in blocks.values()})) > 1:
        identity.append(seed_lists)
    return Grid(
        name=path.stem,
        folder=path.parent.resolve(),
        profile=profile,
        profiles=tuple(profiles),
        time_budget=head.time_budget,
        reduced=" ".join(filter(None, [*notes, changed])) or None,
        digest=digest(without_numbers(repr(identity))),
        text=text,
        tables=tables,
        is_for_cpu=is_for_cpu,
        warnings=(*_warnings(merged(*written), whole, tables, profile), *_one_for_each_reason(idle))
        if is_users
        else (),
    )


def _changes_note(overrides: Layer) -> str | None:
    changes = [
        f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)}"
        for key, value in flattened(overrides).items()
    ]
    return without_numbers(f"Changed from the grid: {', '.join(changes)}.") if changes else None


def _refuse_idle(idle: Sequence[IdleKey], written: Sequence[Layer], path: Path) -> None:
    """Refuses idle keys, but not a file's if another profile, or `--set`, gives or takes away rows."""
    own, _, overrides = written
    changes = flattened({"profiles": own.get("profiles", {}), "set": overrides})
    rows_vary = any(key.rpartition(".")[2] in _CHOOSE_ROWS for key in changes)
    for key in idle:
        if written[key.layer] is overrides:
            raise InputError(f"The setting {key}")
        if key.misleads and not rows_vary:
            raise InputError(f"{path.name}: {key}")


def _one_for_each_reason(idle: Sequence[IdleKey]) -> list[str]:
    return [str(key) for key in {key.reason: key for key in reversed(idle)}.values()]


def _blocks(tables: Sequence[GridTable]) -> list[Block]:
    return [block for table in tables for block in table.blocks.values()]


def _warnings(
    written: Layer, whole: Layer, tables: Sequence[GridTable], profile: str | None
) -> Iterator[str]:
    yield from unused_aliases(written, _blocks(tables))
    head = {key: value for key, value in written.items() if key in GridHead.model_fields}
    if replaced := replaced_keys(head, whole).union(*(table.replaced for table in tables)):
        yield (
            f"the inherited profile {profile} replaces your {', '.join(sorted(replaced))}. "
            f"To keep your values, write them under [profiles.{profile}]."
        )


def _table(
    name: str,
    layers: Sequence[Layer],
    written: Sequence[Layer],
    whole: Layer,
    path: Path,
    effects: KeyEffects,
) -> GridTable:
    source = path.name
    table = whole.get("tables", {}).get(name, {})
    where = f"{source}, [tables.{name}]" if whole.get("tables") else source
    if not re.fullmatch(TABLE_NAME, name) or name.lower() in _REPORT_FILES:
        raise InputError(
            f"{where}: a table's name becomes a file name. Use letters, digits, - and _, "
            f"and none of {', '.join(_REPORT_FILES)}."
        )
    head = _validated(TableHead, table, where)
    try:
        published = None if head.published is None else quoted_rows(head.published, head.layout, path.parent)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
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
        for x in head.sweep or [None]:
            at = place if x is None else f"{place} at {x!r}"
            blocks[at] = _block(
                values if x is None else substituted(values, x), path.parent, at, "time_budget" in whole
            )
            is_timed = "time_budget" in whole or blocks[at].training_time
            if head.layout == "time" and is_timed and not (blocks[at].is_given or blocks[at].has_a_length):
                raise InputError(f"{at}: a table of times needs epochs of one size. Set train.epochs.")
            effects.note(blocks[at], [_parts(layer, setup, name, row) for layer in written])
            if x is not None:
                points[at] = SweepPoint(name=head.sweep_name, value=x)
    return GridTable(name, head, blocks, points, frozenset(replaced), published)


def _block(values: Layer, folder: Path, where: str, has_a_budget: bool) -> Block:
    try:
        values = with_recipe(values, folder, keeps_length=not (has_a_budget or "training_time" in values))
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    return _validated(Block, values, where)


def _block_values(layers: Sequence[Layer], setup: str | None, table_name: str, row: str | None) -> Layer:
    values = merged(*(part for layer in layers for part in _parts(layer, setup, table_name, row)))
    return {key: value for key, value in values.items() if key in Block.model_fields}


def _parts(layer: Layer, setup: str | None, table_name: str, row: str | None) -> list[Layer]:
    """Returns what one layer says about one block, from the most general to the most particular."""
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
