"""Which figures a run gets. A large run gets them for its best rows only."""

from collections.abc import Iterator, Sequence
from itertools import islice
from statistics import fmean

from matplotlib.figure import Figure

from robustbench_nas.core.records import ModelResult, Record, SearchResult
from robustbench_nas.reporting.cells import heading
from robustbench_nas.reporting.leaderboard import Entry
from robustbench_nas.reporting.plots.accuracy import sweep_curves, trade_offs
from robustbench_nas.reporting.plots.canvas import Plot, finished, styled
from robustbench_nas.reporting.plots.drawings import cell_drawings
from robustbench_nas.reporting.plots.progress import pruning, training_curves
from robustbench_nas.reporting.summary import Report
from robustbench_nas.reporting.tables import MeasuredRow
from robustbench_nas.store.run_folder import RunFolder

MOST_ROWS = 10
MOST_OF_A_KIND = 4
_Draft = tuple[str, str, Figure]
"""A name, a caption and a figure."""


def draw_plots(report: Report, run: RunFolder) -> list[Plot]:
    with styled():
        drafts = (*_sweeps(report), *_rankings(report, run), *_searches(report, run))
        return [finished(figure, name, caption, report.run.reduced) for name, caption, figure in drafts]


def _sweeps(report: Report) -> Iterator[_Draft]:
    for table in report.tables:
        by_dataset: dict[str, list[MeasuredRow]] = {}
        for group in table.measured:
            by_dataset.setdefault(group.setting.dataset, []).extend(group.rows)
        for number, (dataset, rows) in enumerate(by_dataset.items(), start=1):
            if table.sweep_name and any(row.clean.mean is not None for row in rows):
                yield (
                    f"sweep-{table.name}-{number}",
                    table.title,
                    sweep_curves(rows, table.sweep_name, dataset),
                )


def _rankings(report: Report, run: RunFolder) -> Iterator[_Draft]:
    drawn: set[tuple[str, ...]] = set()
    for number, ranking in enumerate(report.leaderboard, start=1):
        best = {
            index: (entry, records)
            for index, entry in enumerate(ranking.rows[:MOST_ROWS])
            if entry.rank and (records := _records(run, entry.models))
        }.values()
        # A sweep of eps ranks the same models again and again.
        models = tuple(sorted(key for entry, _ in best for key in entry.models))
        if not best or models in drawn or len(drawn) == MOST_OF_A_KIND:
            continue
        drawn.add(models)
        where = heading(ranking.setting) + f"; the best {MOST_ROWS} rows" * (len(ranking.rows) > MOST_ROWS)
        if len(best) > 1:
            sizes = [fmean(_model(record).parameters for record in records) for _, records in best]
            costs = [_seconds(entry, records, run) for entry, records in best]
            caption = f"Accuracy against size and against cost, with 95% intervals: {where}."
            yield f"trade-offs-{number}", caption, trade_offs([entry for entry, _ in best], sizes, costs)
        if trained := {
            entry.name: _model(records[0]) for entry, records in best if _model(records[0]).epochs
        }:
            caption = f"Training, first seed; a dot marks the epoch kept: {where}."
            yield f"training-{number}", caption, training_curves(trained)


def _searches(report: Report, run: RunFolder) -> Iterator[_Draft]:
    names: dict[str, str] = {}
    for ranking in report.leaderboard:
        for entry in ranking.rows:
            for key in entry.searches[:1]:
                names.setdefault(key, f"{entry.network} on {ranking.setting.dataset}, first seed")
    done = ((name, record.result) for key, name in names.items() for record in _records(run, [key]))
    for number, (name, search) in enumerate(islice(done, MOST_OF_A_KIND), start=1):
        assert isinstance(search, SearchResult)
        caption = f"The cells found by {name}. Node 0 is a cell's input; its output joins the others."
        yield f"cells-{number}", caption, cell_drawings(search.genotype)
        if search.trials and search.ops:
            yield f"search-{number}", f"Rewards, and how the search narrowed: {name}.", pruning(search)


def _records(run: RunFolder, keys: Sequence[str]) -> list[Record]:
    return list(filter(None, (run.stage(key).record() for key in keys)))


def _model(record: Record) -> ModelResult:
    assert isinstance(record.result, ModelResult)
    return record.result


def _seconds(entry: Entry, trainings: Sequence[Record], run: RunFolder) -> float:
    if not _model(trainings[0]).epochs:
        return 0
    parts = (trainings, _records(run, entry.searches))
    return sum(fmean(record.seconds for record in records) for records in parts if records)
