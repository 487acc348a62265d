"""The numbers of a manifest's tables."""

from pydantic import Field

from robustbench_nas.core.manifest import CERTIFY, Layout, Row, SweepPoint, Table
from robustbench_nas.core.published import Published, load_published
from robustbench_nas.core.records import Environment
from robustbench_nas.core.results import Contest, ResultWarning
from robustbench_nas.core.text import first_sentence
from robustbench_nas.core.values import Frozen
from robustbench_nas.core.verdict import unreliable
from robustbench_nas.reporting.results.costs import Costs, costs_of
from robustbench_nas.reporting.results.leaderboard import LeaderboardRow, comparable_rows
from robustbench_nas.reporting.results.model_groups import ModelGroup, ModelGroups, Setting
from robustbench_nas.reporting.results.stage_results import StageResults
from robustbench_nas.reporting.results.standings import Entry, Standings, standings_of
from robustbench_nas.reporting.results.statistic import Missing, Statistic


class SearchCost(Frozen):
    seconds: Statistic
    devices: tuple[str, ...]
    hardware: tuple[str, ...]


class Timing(Frozen):
    epoch: Statistic | None
    attacks: dict[str, Statistic | None]
    """The seconds that each attack takes for 100 images."""


class MeasuredRow(Costs):
    network: str
    defense: str
    transfer_source: str | None
    sweep: SweepPoint | None
    clean: Statistic
    attacks: dict[str, Statistic]
    worst_case: Statistic
    """The fraction of images that survive all of the row's attacks in this table."""
    certified: Statistic | None = Field(None, exclude_if=lambda result: result is None)
    """The fraction of images that are proved robust, if that was asked for."""
    balanced_clean: Statistic | None = Field(None, exclude_if=lambda result: result is None)
    balanced_worst_case: Statistic | None = Field(None, exclude_if=lambda result: result is None)
    """The balanced accuracies are means over the classes, given only if those are unequal."""
    selection: Contest | None = Field(None, exclude_if=lambda found: found is None)
    held_out_loss: Statistic | None = Field(None, exclude_if=lambda loss: loss is None)
    parameters: Statistic
    search_cost: SearchCost | None
    search_method: str
    timing: Timing | None
    """The timing, which only the rows of a table of times have."""
    warnings: tuple[ResultWarning, ...]
    unreliable: tuple[str, ...] = Field((), exclude_if=lambda codes: not codes)
    """The codes of any warnings for which its worst case says nothing of its robustness."""
    warnings_by_seed: dict[int, tuple[ResultWarning, ...]] = Field(exclude=True)
    models: dict[int, str]
    """The stage key of each seed's model."""
    searches: dict[int, str | None] = Field({}, exclude=True)

    @property
    def label(self) -> str:
        return f"{self.network} ({self.sweep})" if self.sweep else self.network

    @property
    def name(self) -> str:
        return f"{self.label} + {self.defense}"

    @property
    def minimum(self) -> Statistic | None:
        """The attack with the lowest mean, or one that has none yet."""
        return min(
            self.attacks.values(), key=lambda result: -1 if result.mean is None else result.mean, default=None
        )


class RowGroup(Frozen):
    setting: Setting
    rows: tuple[MeasuredRow, ...]
    standings: Standings = Standings()
    compared: tuple[LeaderboardRow, ...] = Field((), exclude=True)
    """The rows behind `standings`, as the leaderboard has them."""


class TableResult(Frozen):
    name: str
    title: str
    caption: str | None
    latex_caption: str | None = Field(None, exclude=True)
    layout: Layout
    columns: tuple[str, ...]
    black_box: tuple[str, ...]
    """The columns whose images were made on another network."""
    show_cost: bool
    show_minimum: bool
    show_loss: bool = Field(False, exclude=True)
    expected_order: tuple[str, ...] = Field((), exclude=True)
    measured: tuple[RowGroup, ...]
    published: Published | None

    @property
    def short_title(self) -> str:
        return first_sentence(self.title)

    @property
    def rows(self) -> list[MeasuredRow]:
        return [row for group in self.measured for row in group.rows]

    @property
    def has_proofs(self) -> bool:
        return any(row.certified for row in self.rows)

    @property
    def quoted_columns(self) -> list[str]:
        """The published results that none of the measured columns is named for."""
        names = (name for row in (self.published.rows if self.published else ()) for name in row.attacks)
        own = {column.casefold() for column in self.columns}
        return list({name.casefold(): name for name in names if name.casefold() not in own}.values())

    @property
    def sweep_name(self) -> str | None:
        return next((row.sweep.name for row in self.rows if row.sweep), None)


def measure_table(table: Table, groups: ModelGroups, results: StageResults) -> TableResult:
    return TableResult(
        name=table.name,
        title=table.title,
        caption=table.caption,
        latex_caption=table.latex_caption,
        layout=table.layout,
        columns=table.columns,
        black_box=tuple(column for column in table.columns if _is_black_box(column, table, results)),
        show_cost=table.show_cost,
        show_minimum=table.show_minimum,
        show_loss=table.show_loss,
        expected_order=table.expected_order,
        measured=tuple(
            _measure_group(rows, table, group, results) for group, rows in groups.split(table.rows)
        ),
        published=load_published(table.published) if isinstance(table.published, str) else table.published,
    )


def describe_hardware(environment: Environment) -> str:
    if environment.device != "cpu":
        return environment.hardware
    return f"{environment.hardware}, {environment.threads} thread{'s' * (environment.threads != 1)}"


def _is_black_box(column: str, table: Table, results: StageResults) -> bool:
    keys = (run.attacks[column] for row in table.rows for run in row.runs if column in run.attacks)
    return any(outcome.family == "transfer" for outcome in results.outcomes(keys))


def _measure_group(rows: list[Row], table: Table, group: ModelGroup, results: StageResults) -> RowGroup:
    compared = comparable_rows(rows, group, results)
    entries = [Entry(row.network, row.defense, sample, bool(row.searches)) for row, sample in compared]
    return RowGroup(
        setting=group.setting,
        rows=tuple(_measure_row(row, table, group, results) for row in rows),
        standings=standings_of(entries, table.expected_order),
        compared=tuple(row for row, _ in compared),
    )


def _measure_row(row: Row, table: Table, group: ModelGroup, results: StageResults) -> MeasuredRow:
    models = {run.seed: run.model for run in row.runs}
    stages = {
        column: {run.seed: run.attacks[column] for run in row.runs if column in run.attacks}
        for column in dict.fromkeys(column for run in row.runs for column in run.attacks)
    }
    cleans = {run.seed: (run.clean,) for run in row.runs}
    # Without an attack there is no worst case: clean accuracy must not stand in for it.
    attacked = {
        run.seed: (run.clean, *run.attacks.values(), *results.done(run.earlier))
        for run in row.runs
        if run.attacks
    }
    finished = (results.outcomes(keys) for keys in attacked.values() if results.done(keys) == list(keys))
    return MeasuredRow(
        **costs_of(models, results),
        unreliable=tuple(sorted({code for outcomes in finished for code in unreliable(outcomes)})),
        network=row.network,
        defense=row.defense,
        transfer_source=row.transfer_source,
        sweep=row.sweep,
        clean=results.accuracy(cleans),
        attacks={
            column: results.accuracy({seed: (key,) for seed, key in keys.items()})
            for column, keys in stages.items()
        },
        worst_case=results.accuracy(attacked),
        balanced_clean=results.balanced(cleans) if group.images.is_unequal else None,
        balanced_worst_case=results.balanced(attacked) if group.images.is_unequal else None,
        selection=results.selection(models.values()),
        certified=results.certified(
            {run.seed: run.measurements[CERTIFY] for run in row.runs if CERTIFY in run.measurements}
        ),
        held_out_loss=results.known(models, lambda stage: stage.held_out_loss) if table.show_loss else None,
        parameters=results.cost(models, lambda stage: stage.parameters or 0),
        search_cost=_search_cost(row, results),
        search_method=_search_method(row.strategy),
        timing=_timing(models, stages, results) if table.layout == "time" else None,
        warnings=group.warnings(row),
        warnings_by_seed={seed: group.model_warnings(key) for seed, key in models.items()},
        models=models,
        searches={run.seed: run.search for run in row.runs},
    )


def _timing(models: dict[int, str], stages: dict[str, dict[int, str]], results: StageResults) -> Timing:
    return Timing(
        epoch=results.pace(models),
        attacks={column: results.pace(keys, 100) for column, keys in stages.items()},
    )


def _search_cost(row: Row, results: StageResults) -> SearchCost | None:
    searches = {run.seed: run.search for run in row.runs if run.search}
    if not searches:
        return None
    environments = [
        stage.environment
        for stage in map(results.summary, searches.values())
        if not isinstance(stage, Missing)
    ]
    return SearchCost(
        seconds=results.cost(searches, lambda stage: stage.seconds),
        devices=tuple(sorted({environment.device for environment in environments})),
        hardware=tuple(sorted(set(map(describe_hardware, environments)))),
    )


def _search_method(strategy: str | None) -> str:
    if strategy is None:
        return "Fixed"
    return "Anti-Bandit" if strategy == "abandit" else "Bandit" if strategy.startswith("ucbnas") else strategy
