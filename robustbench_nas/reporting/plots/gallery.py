"""Which figures a run gets. A large run gets them for its best rows only."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from statistics import fmean
from typing import NamedTuple

from matplotlib.figure import Figure

from robustbench_nas.core.genotype import Genotype
from robustbench_nas.core.manifest import ImageSet, Manifest
from robustbench_nas.core.records import Record
from robustbench_nas.core.results import ModelResult, ResultWarning, SearchResult
from robustbench_nas.reporting.details.effects import searches_of
from robustbench_nas.reporting.details.table import DetailRow
from robustbench_nas.reporting.plots.accuracy import TradeOff, brackets, intervals, sweep_curves, trade_offs
from robustbench_nas.reporting.plots.canvas import MOST_LOOKS, Looks, Plot, finished, styled
from robustbench_nas.reporting.plots.details import accuracy_by_eps, confusions, success_by_passes
from robustbench_nas.reporting.plots.drawings import drawing
from robustbench_nas.reporting.plots.examples import examples
from robustbench_nas.reporting.plots.progress import rewards, training_curves
from robustbench_nas.reporting.results.leaderboard import LeaderboardRow
from robustbench_nas.reporting.results.run_results import RunResults
from robustbench_nas.reporting.results.tables import MeasuredRow
from robustbench_nas.reporting.tables.legend import heading
from robustbench_nas.store.arrays import read_arrays
from robustbench_nas.store.run_folder import RunFolder
from robustbench_nas.store.stage_folder import StageFolder

MOST_ROWS = 10
MOST_RANKINGS = 4
FEWEST_SEARCHES, MOST_SEARCHES = 4, 8
MOST_SECTIONS = 6
_DETAIL_PLOTS: dict[str, tuple[Callable[[Sequence[DetailRow], Looks], Figure], str]] = {
    "distances": (accuracy_by_eps, "Robust accuracy at every ε, with a dot for the attacks at one ε"),
    "certify": (accuracy_by_eps, "Proved accuracy at every radius, under a band of the undecided images"),
    "classes": (confusions, "What each class is taken for under attack"),
    "attacks": (success_by_passes, "Success against passes, with a tick at the most that an image took"),
}


class _Draft(NamedTuple):
    name: str
    caption: str
    figure: Figure
    alerts: Sequence[str] = ()
    table: str | None = "leaderboard"


def draw_plots(report: RunResults, run: RunFolder, manifest: Manifest) -> list[Plot]:
    looks = Looks()
    reduced = [f"Reduced run: {report.run.reduced}"] if report.run.reduced else []
    with styled():
        drafts = (
            *_intervals(report, looks),
            *_brackets(report),
            *_details(report, looks),
            *_sweeps(report, looks),
            *_rankings(report, run, looks),
            *_examples(report, run, manifest),
            *_trainings(report, run, looks),
            *_searches(report, run, manifest),
        )
        return [
            finished(figure, name, caption, [*alerts, *reduced], table)
            for name, caption, figure, alerts, table in drafts
        ]


def _doubts(warnings: Iterable[ResultWarning], lacks_seeds: bool) -> list[str]:
    reasons = [*dict.fromkeys(one.code for one in warnings), *(["unfinished seeds"] if lacks_seeds else [])]
    return [f"Hollow points are doubtful; see their table: {', '.join(reasons)}."] if reasons else []


def _intervals(report: RunResults, looks: Looks) -> Iterator[_Draft]:
    rankings = [
        ranking for ranking in report.leaderboard if sum(bool(entry.rank_range) for entry in ranking.rows) > 1
    ]
    for number, ranking in enumerate(rankings[:MOST_RANKINGS], start=1):
        rows = [
            (f"{network} + {entry.defense}", entry)
            for entry, network in zip(ranking.rows, ranking.networks(), strict=True)
            if entry.rank_range
        ]
        where, rows = (
            heading(ranking.setting) + f"; the best {3 * MOST_ROWS} rows" * (len(rows) > 3 * MOST_ROWS),
            rows[: 3 * MOST_ROWS],
        )
        alerts = _doubts(
            (one for _, entry in rows for one in entry.warnings),
            any(entry.worst_case.missing for _, entry in rows),
        )
        yield _Draft(
            f"intervals-{number}",
            f"Worst-case accuracy with its 95% interval: {where}.",
            intervals(rows, looks),
            alerts,
        )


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


def _details(report: RunResults, looks: Looks) -> Iterator[_Draft]:
    for table in (table for table in report.details if table.name in _DETAIL_PLOTS):
        draw, caption = _DETAIL_PLOTS[table.name]
        for number, (section, rows) in enumerate(islice(table.sections().items(), MOST_SECTIONS), start=1):
            if drawn := [row for row in rows if row.curve or row.confusion][:MOST_ROWS]:
                doubts = [f"{row.name} has warnings; see its table." for row in drawn if row.warnings]
                yield _Draft(
                    f"{table.name}-{number}",
                    f"{caption}: {section}.",
                    draw(drawn, looks),
                    doubts,
                    f"details/{table.name}",
                )


def _sweeps(report: RunResults, looks: Looks) -> Iterator[_Draft]:
    for table in report.tables:
        by_dataset: dict[str, list[MeasuredRow]] = {}
        for group in table.measured:
            dataset, threat = group.setting.dataset, group.setting.threat
            swept = {row.sweep and row.sweep.value for row in group.rows}
            sweeps_sigma = threat.smoothing and swept == {threat.smoothing.sigma}
            title = f"{dataset}, smoothed" if sweeps_sigma else threat.qualified(dataset)
            by_dataset.setdefault(title, []).extend(group.rows)
        for number, (dataset, rows) in enumerate(by_dataset.items(), start=1):
            if table.sweep_name and any(row.clean.mean is not None for row in rows):
                warnings = (warning for row in rows for warning in row.warnings + row.worst_case.warnings)
                alerts = _doubts(warnings, any(row.worst_case.missing for row in rows))
                figure = sweep_curves(rows, table.sweep_name, dataset, looks)
                yield _Draft(f"sweep-{table.name}-{number}", table.title, figure, alerts, table.name)


def _rankings(report: RunResults, run: RunFolder, looks: Looks) -> Iterator[_Draft]:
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
                trade_offs([_trade_off(*row, run) for row in best], looks),
                _doubts(warnings, any(entry.worst_case.missing for _, entry, _ in best)),
            )


def _examples(report: RunResults, run: RunFolder, manifest: Manifest) -> Iterator[_Draft]:
    """Shows what the last attack on each leader did, which is usually the strongest."""
    seeds = {
        (row.test_set, row.threat, seed.model): seed
        for table in reversed(manifest.tables)
        for row in table.rows
        for seed in row.runs
    }
    leaders = [
        (ranking.setting, ranking.rows[0]) for ranking in report.leaderboard if ranking.rows[0].rank_range
    ]
    for number, (setting, entry) in enumerate(leaders[:MOST_RANKINGS], start=1):
        seed = seeds[setting.test_set, setting.threat, entry.models[0]]
        names = dict(enumerate(manifest.test_sets.get(setting.test_set, ImageSet()).class_names))
        for column, key in reversed(seed.attacks.items()):
            stage, clean = run.stage(key), run.stage(seed.clean)
            found = (
                read_arrays(stage.examples_file) if stage.record() and clean.per_image_file.exists() else {}
            )
            if len(rows := found.get("rows", ())):
                labels = (
                    read_arrays(clean.per_image_file)["label"],
                    read_arrays(stage.per_image_file)["predicted"],
                )
                true, answers = ([names.get(one, str(one)) for one in part[rows].tolist()] for part in labels)
                caption = f"The first images on which {column} fooled {entry.name}: {heading(setting)}."
                yield _Draft(
                    f"examples-{number}",
                    caption,
                    examples(found["clean"], found["adversarial"], true, answers),
                )
                break


def _trainings(report: RunResults, run: RunFolder, looks: Looks) -> Iterator[_Draft]:
    for table in report.tables:
        by_dataset: dict[str, dict[str, MeasuredRow]] = {}
        for group in table.measured:
            for row in group.rows:
                by_dataset.setdefault(group.setting.dataset, {}).setdefault(
                    next(iter(row.models.values())), row
                )
        pages = []
        for dataset, rows in by_dataset.items():
            is_swept = len({(row.network, row.defense) for row in rows.values()}) < len(rows)
            stages = ((row, run.stage(key)) for key, row in islice(rows.items(), MOST_SECTIONS * MOST_LOOKS))
            trained = [
                curve
                for row, stage in stages
                if (curve := _curve(f"{row.label if is_swept else row.network} + {row.defense}", stage))[
                    1
                ].epochs
            ]
            pages += [
                (dataset, trained[first : first + MOST_LOOKS]) for first in range(0, len(trained), MOST_LOOKS)
            ]
        for number, (dataset, page) in enumerate(pages, start=1):
            caption = f"Training on {dataset}, first seed; a dot marks the epoch kept."
            yield _Draft(
                f"training-{table.name}-{number}", caption, training_curves(page, looks), table=table.name
            )


def _curve(name: str, stage: StageFolder) -> tuple[str, ModelResult]:
    """Reads a training's curves, even if it failed, since they may show why."""
    if record := stage.record():
        return name, _model(record)
    return f"{name} (failed)", ModelResult(
        parameters=0, epochs=stage.epochs_so_far() if stage.failure() else ()
    )


def _searches(report: RunResults, run: RunFolder, manifest: Manifest) -> Iterator[_Draft]:
    names: dict[str, str] = {}
    best_of_table: dict[str, str] = {}
    for ranking in report.leaderboard:
        for entry in (entry for entry in ranking.rows if entry.searches):
            names.setdefault(entry.searches[0], f"{entry.network} on {ranking.setting.dataset}, first seed")
            best_of_table = dict.fromkeys(entry.tables, entry.searches[0]) | best_of_table
    leaders = [key for key in names if key in best_of_table.values()]
    chosen = list(dict.fromkeys([*leaders, *names]))[: min(max(len(leaders), FEWEST_SEARCHES), MOST_SEARCHES)]
    tables = {
        entry.searches[0]: entry.tables[0]
        for ranking in report.leaderboard
        for entry in ranking.rows
        if entry.searches
    }
    if not report.tables:
        chosen = list(names := searches_of(manifest))
    for number, record in enumerate(_records(run, chosen), start=1):
        search, name, table = record.result, names[record.key], tables.get(record.key)
        assert isinstance(search, SearchResult)
        alerts = [f"Warning: {warning.code}." for warning in search.warnings]
        caption = (
            f"The cells found by {name}. Node 0 is a cell's input; its output joins the others."
            if isinstance(search.genotype, Genotype)
            else f"The network found by {name}."
        )
        yield _Draft(f"cells-{number}", caption, drawing(search.genotype), alerts, table)
        if len(search.trials) > 1 and not search.ops:
            yield _Draft(f"search-{number}", f"Rewards: {name}.", rewards(search), alerts, table)
        elif search.trials and search.ops:
            caption = f"Rewards, and how the search narrowed: {name}."
            yield _Draft(f"search-{number}", caption, rewards(search), alerts, table)


def _records(run: RunFolder, keys: Sequence[str]) -> list[Record]:
    return list(filter(None, (run.stage(key).record() for key in keys)))


def _model(record: Record) -> ModelResult:
    assert isinstance(record.result, ModelResult)
    return record.result


def _trade_off(name: str, entry: LeaderboardRow, trainings: Sequence[Record], run: RunFolder) -> TradeOff:
    work = (trainings, _records(run, entry.searches)) if _model(trainings[0]).epochs else ()
    minutes = sum(fmean(record.seconds for record in records) for records in work if records) / 60
    return TradeOff(name, entry, fmean(_model(record).parameters for record in trainings), minutes)
