"""Expanding a grid into keyed stages. Work that rows share gets one key, and so runs once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.manifest import Row, Table
from robustbench_nas.core.shipped import published_tables
from robustbench_nas.grids.grid import Grid, GridTable
from robustbench_nas.grids.schema import Block
from robustbench_nas.grids.sweep import check_sweep_changes
from robustbench_nas.planning.budget.budget import Budget
from robustbench_nas.planning.resolving.inputs import Inputs
from robustbench_nas.planning.resolving.names import ResolvedBlock, resolve_block, with_checkpoints_told_apart
from robustbench_nas.planning.rows.held_out_loss import check_losses_compare
from robustbench_nas.planning.rows.planner import RowPlanner
from robustbench_nas.planning.stage_graph import Plan
from robustbench_nas.plugins.objects import label
from robustbench_nas.plugins.sources import running_files_once
from robustbench_nas.stages.tracer import Tracer
from robustbench_nas.store.run_folder import RunFolder

MAX_STAGES = 100_000


@running_files_once()
def make_plan(
    grid: Grid,
    only: Sequence[str],
    data_dir: Path | None,
    *,
    inputs: Inputs | None = None,
    run: RunFolder | None = None,
    reports: bool = False,
    budget: Budget | None = None,
) -> Plan:
    """A plan that only `reports` is not going to be run."""
    tables = grid.only(only)
    blocks = {place: block for table in tables for place, block in table.blocks.items()}
    _refuse_huge(grid, list(blocks.values()))
    resolved = {}
    # Every name is checked before any data is read or downloaded.
    for place, block in blocks.items():
        with errors_at(place):
            if block.has_a_race and not grid.time_budget:
                raise InputError(
                    'There is nothing to run. Add strategies = ["abandit"] or models = ["lenet"], or a '
                    "time_budget, within which rbnas chooses the network."
                )
            resolved[place] = resolve_block(block, grid.folder)
    resolved = with_checkpoints_told_apart(resolved)
    plan = Plan(run=run, tracer=Tracer(data_dir, run, grid.digest, reports=reports), budget=budget)
    data = inputs or Inputs(data_dir)
    for table in tables:
        rows: list[Row] = []
        points = len(set(table.head.sweep)) or 1
        for number, place in enumerate(table.blocks):
            swept = list(table.blocks.values())[number - number % points :][:points]
            with errors_at(place):
                planner = RowPlanner(plan, resolved[place], data, table.points.get(place), swept)
                rows += planner.rows()
        own_blocks = [resolved[place] for place in table.blocks]
        with errors_at(f"{grid.name}, table {table.name}"):
            check_sweep_changes(rows)
            if table.head.show_loss:
                check_losses_compare(own_blocks, data)
        plan.tables.append(_table(table, own_blocks, rows))
    return plan


@contextmanager
def errors_at(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def _refuse_huge(grid: Grid, blocks: Sequence[Block]) -> None:
    stages = sum(
        len(block.seeds)
        * len(block.strategies + block.models)
        * len(block.defenses)
        * (len(block.attacks) + 3)
        for block in blocks
    )
    if stages > MAX_STAGES:
        raise InputError(
            f"The grid {grid.name} has about {stages:,} stages; the limit is {MAX_STAGES:,}. "
            "Use fewer seeds, or split it."
        )


def _table(table: GridTable, blocks: Sequence[ResolvedBlock], rows: Sequence[Row]) -> Table:
    ranking = {label(resolved.block.ranking_attack) for resolved in blocks}
    columns = dict.fromkeys(column for row in rows for column in row.runs[0].attacks)
    return Table(
        name=table.name,
        title=table.head.title or table.name,
        caption=table.head.caption,
        latex_caption=table.head.latex_caption,
        layout=table.head.layout,
        columns=tuple(sorted(columns, key=lambda column: column in ranking)),
        show_cost=table.head.show_cost,
        show_minimum=table.head.show_minimum,
        show_loss=table.head.show_loss,
        expected_order=table.head.expected_order,
        published=table.head.published if table.head.published in published_tables() else table.published,
        rows=tuple(rows),
    )
