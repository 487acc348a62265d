"""Which figures a run gets. A large run gets them for its best rows only."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from statistics import fmean
from typing import NamedTuple

from matplotlib.figure import Figure

from robustbench_nas.core.genotype import Genotype
from robustbench_nas.core.records import Record
from robustbench_nas.core.results import Caveat, ModelResult, SearchResult
from robustbench_nas.reporting.plots.accuracy import TradeOff, brackets, sweep_curves, trade_offs
from robustbench_nas.reporting.plots.canvas import Plot, finished, styled
from robustbench_nas.reporting.plots.details import accuracy_by_eps, confusions, success_by_passes
from robustbench_nas.reporting.plots.drawings import cell_drawings, listing
from robustbench_nas.reporting.plots.progress import rewards, training_curves
from robustbench_nas.reporting.results.leaderboard import LeaderboardRow
from robustbench_nas.reporting.results.run_results import RunResults
from robustbench_nas.reporting.results.tables import MeasuredRow
from robustbench_nas.reporting.tables.legend import heading
from robustbench_nas.store.run_folder import RunFolder

MOST_ROWS = 10
MOST_RANKINGS = 4
FEWEST_SEARCHES, MOST_SEARCHES = 4, 8
MOST_SECTIONS = 6
_DETAIL_PLOTS = {
    "distances": (accuracy_by_eps, "Robust accuracy at every ε, with a dot for the attacks at one ε"),
    "classes": (confusions, "What each class is taken for under attack"),
    "attacks": (success_by_passes, "Success against passes, with a tick at the most that an image took"),
}


class _Draft(NamedTuple):
    name: str
    caption: str
    figure: Figure
    alerts: Sequence[str] = ()


def draw_plots(report: RunResults, run: RunFolder) -> list[Plot]:
    reduced = [f"Reduced run: {report.run.reduced}"] if report.run.reduced else []
    with styled():
        drafts = (
            *_brackets(report),
            *_details(report),
            *_sweeps(report),
            *_rankings(report, run),
            *_searches(report, run),
        )
        return [
            finished(figure, name, caption, [*alerts, *reduced]) for name, caption, figure, alerts in drafts
        ]


def _doubts(warnings: Iterable[Caveat], lacks_seeds: bool) -> list[str]:
    reasons = [*dict.fromkeys(one.code for one in warnings), *(["unfinished seeds"] if lacks_seeds else [])]
    return [f"Hollow points are doubtful; see their table: {', '.join(reasons)}."] if reasons else []


def _brackets(report: RunResults) -> Iterator[_Draft]:
    for number, ranking in enumerate(report.leaderboard[:MOST_SECTIONS], start=1):
        rows = [
            (f"{network} + {entry.defense}", entry)
            for entry, network in zip(ranking.rows, ranking.networks(), strict=True)
            if entry.certified and None not in (entry.certified.mean, entry.worst_case.mean)
        ]
        if rows:
            caption = f"The true robust accuracy lies on each bar: {heading(ranking.setting)}."
            yield _Draft(f"brackets-{number}", caption, brackets(rows[: 3 * MOST_ROWS]))


def _details(report: RunResults) -> Iterator[_Draft]:
    for table in (table for table in report.details if table.name in _DETAIL_PLOTS):
        draw, caption = _DETAIL_PLOTS[table.name]
        for number, (section, rows) in enumerate(islice(table.sections().items(), MOST_SECTIONS), start=1):
            if drawn := [row for row in rows if row.curve or row.confusion][:MOST_ROWS]:
                doubts = [f"{row.name} has warnings; see its table." for row in drawn if row.warnings]
                yield _Draft(f"{table.name}-{number}", f"{caption}: {section}.", draw(drawn), doubts)


def _sweeps(report: RunResults) -> Iterator[_Draft]:
    for table in report.tables:
        by_dataset: dict[str, list[MeasuredRow]] = {}
        for group in table.measured:
            by_dataset.setdefault(group.setting.dataset, []).extend(group.rows)
        for number, (dataset, rows) in enumerate(by_dataset.items(), start=1):
            if table.sweep_name and any(row.clean.mean is not None for row in rows):
                warnings = (warning for row in rows for warning in row.warnings + row.worst_case.warnings)
                alerts = _doubts(warnings, any(row.worst_case.missing for row in rows))
                figure = sweep_curves(rows, table.sweep_name, dataset)
                yield _Draft(f"sweep-{table.name}-{number}", table.title, figure, alerts)


def _rankings(report: RunResults, run: RunFolder) -> Iterator[_Draft]:
    drawn: set[frozenset[str]] = set()
    for number, ranking in enumerate(report.leaderboard, start=1):
        best = [
            (f"{network} + {entry.defense}", entry, records)
            for entry, network in zip(ranking.rows[:MOST_ROWS], ranking.networks(), strict=False)
            if entry.interval and (records := _records(run, entry.models))
        ]
        # A sweep of eps ranks the same models at each eps, and one plot of them is enough.
        models = frozenset(key for _, entry, _ in best for key in entry.models)
        if not best or models in drawn or len(drawn) == MOST_RANKINGS:
            continue
        drawn.add(models)
        where = heading(ranking.setting) + f"; the best {MOST_ROWS} rows" * (len(ranking.rows) > MOST_ROWS)
        if len(best) > 1:
            warnings = (warning for _, entry, _ in best for warning in entry.warnings)
            yield _Draft(
                f"trade-offs-{number}",
                f"Accuracy against size and against cost, with 95% intervals: {where}.",
                trade_offs([_trade_off(*row, run) for row in best]),
                _doubts(warnings, any(entry.worst_case.missing for _, entry, _ in best)),
            )
        if trained := [(name, _model(records[0])) for name, _, records in best if _was_checked(records[0])]:
            caption = f"Training, first seed; a dot marks the epoch kept: {where}."
            yield _Draft(f"training-{number}", caption, training_curves(trained))


def _searches(report: RunResults, run: RunFolder) -> Iterator[_Draft]:
    names: dict[str, str] = {}
    best_of_table: dict[str, str] = {}
    for ranking in report.leaderboard:
        for entry in (entry for entry in ranking.rows if entry.searches):
            names.setdefault(entry.searches[0], f"{entry.network} on {ranking.setting.dataset}, first seed")
            best_of_table = dict.fromkeys(entry.tables, entry.searches[0]) | best_of_table
    leaders = [key for key in names if key in best_of_table.values()]
    chosen = list(dict.fromkeys([*leaders, *names]))[: min(max(len(leaders), FEWEST_SEARCHES), MOST_SEARCHES)]
    for number, record in enumerate(_records(run, chosen), start=1):
        search, name = record.result, names[record.key]
        assert isinstance(search, SearchResult)
        alerts = [f"Warning: {warning.code}." for warning in search.warnings]
        if isinstance(search.genotype, Genotype):
            caption = f"The cells found by {name}. Node 0 is a cell's input; its output joins the others."
            yield _Draft(f"cells-{number}", caption, cell_drawings(search.genotype), alerts)
        else:
            yield _Draft(f"cells-{number}", f"The network found by {name}.", listing(search.genotype), alerts)
        if len(search.trials) > 1 and not search.ops:
            yield _Draft(f"search-{number}", f"Rewards: {name}.", rewards(search), alerts)
        elif search.trials and search.ops:
            caption = f"Rewards, and how the search narrowed: {name}."
            yield _Draft(f"search-{number}", caption, rewards(search), alerts)


def _records(run: RunFolder, keys: Sequence[str]) -> list[Record]:
    return list(filter(None, (run.stage(key).record() for key in keys)))


def _model(record: Record) -> ModelResult:
    assert isinstance(record.result, ModelResult)
    return record.result


def _was_checked(record: Record) -> bool:
    """Whether the training held images out, and so has accuracies to draw."""
    epochs = _model(record).epochs
    return bool(epochs) and all(epoch.robust is not None for epoch in epochs)


def _trade_off(name: str, entry: LeaderboardRow, trainings: Sequence[Record], run: RunFolder) -> TradeOff:
    work = (trainings, _records(run, entry.searches)) if _model(trainings[0]).epochs else ()
    minutes = sum(fmean(record.seconds for record in records) for records in work if records) / 60
    return TradeOff(name, entry, fmean(_model(record).parameters for record in trainings), minutes)
