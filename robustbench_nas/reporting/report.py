"""From a run folder to its report's files."""

import gc
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ValidationError

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.manifest import Manifest, TableName
from robustbench_nas.core.text import counted
from robustbench_nas.reporting.details.gathering import gather_details
from robustbench_nas.reporting.details.wording import detail_csv, detail_text
from robustbench_nas.reporting.findings import findings_of, reservations
from robustbench_nas.reporting.formats.csv import leaderboard_csv, table_csv
from robustbench_nas.reporting.formats.html import as_html, as_notebook_html
from robustbench_nas.reporting.formats.latex import as_latex, prose_as_latex
from robustbench_nas.reporting.formats.markdown import as_markdown, prose_as_markdown
from robustbench_nas.reporting.formats.records import flat_records
from robustbench_nas.reporting.method import Paragraph, method_of
from robustbench_nas.reporting.results.leaderboard import rank_models
from robustbench_nas.reporting.results.model_groups import ModelGroups
from robustbench_nas.reporting.results.run_results import RunInfo, RunResults
from robustbench_nas.reporting.results.stage_results import StageResults
from robustbench_nas.reporting.results.tables import measure_table
from robustbench_nas.reporting.tables.layouts import text_table
from robustbench_nas.reporting.tables.leaderboard import leaderboard_table
from robustbench_nas.reporting.tables.text_table import TextTable
from robustbench_nas.store.atomic import write_atomically
from robustbench_nas.store.run_folder import RunFolder

if TYPE_CHECKING:
    from robustbench_nas.reporting.plots.canvas import Plot

_SUFFIXES = ("md", "tex", "csv", "json")
_OUR_FIGURE = re.compile(
    r"(sweep-.+|training(-.+)?|intervals|brackets|trade-offs|cells|search|distances|attacks|classes|examples)-\d+\.(svg|pdf)"
)


class Report(RunResults):
    """The results of a run, from `rb.bench` or `rb.load_report`. In a notebook it shows its tables.

    `run`, `tables`, `leaderboard` and `details` hold what the fields of those names hold in results.json.

    >>> worst = [record for record in report.records() if record["attack"] == "worst case"]
    >>> all(0 <= record["accuracy"] <= 1 for record in worst)
    True
    """

    def records(self) -> list[dict[str, Any]]:
        """Returns one flat dict for each row of each table, seed and attack, as `pandas.DataFrame` takes
        them.

        `attack` is a column's name, "clean", or "worst case" (per image, over the row's attacks in that
        table). `accuracy` is a fraction, or None if `status` is not "done". No published result is included.

        >>> sorted(report.records()[0].keys() & {"network", "defense", "attack", "seed", "accuracy"})
        ['accuracy', 'attack', 'defense', 'network', 'seed']
        """
        return list(flat_records(self))

    def __repr__(self) -> str:
        rows = sum(len(ranking.rows) for ranking in self.leaderboard)
        size = f"{counted(len(self.tables), 'table')}, {counted(rows, 'row')} on the leaderboard"
        return f"<Report of {self.run.title!r}: {size}{', reduced' * bool(self.run.reduced)}>"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return as_notebook_html(_text_tables(self))


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would spend a third of the time on records that hold no cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def load_report(run: RunFolder, manifest: Manifest | None = None) -> Report:
    """Reads a run's results. A command passes its own manifest, since another may have replaced it."""
    manifest = manifest or run.manifest()
    results = StageResults(run, manifest)
    groups = ModelGroups(manifest, results)
    return Report(
        run=RunInfo(
            grid=manifest.grid,
            profile=manifest.profile,
            command=manifest.command,
            grid_text=manifest.grid_text,
            reduced=manifest.reduced,
            environments=results.environments,
        ),
        tables=tuple(measure_table(table, groups, results) for table in manifest.tables),
        leaderboard=rank_models(manifest, groups, results),
        joint_leaderboard=rank_models(manifest, groups, results, jointly=True),
        details=gather_details(manifest, groups, results, run),
    )


def write_report(
    report: Report, run: RunFolder, out: Path | None = None, manifest: Manifest | None = None
) -> Path:
    """Write the report's files to `out`, or else to its grid's report folder. Returns the folder."""
    # matplotlib is slow to import, and the leaderboard alone needs none of it.
    from robustbench_nas.reporting.plots.gallery import draw_plots

    own = RunFolder(run.root, report.run.grid)
    folder, manifest = out or own.report_folder, manifest or own.manifest()
    plots = draw_plots(report, run, manifest)
    files = list(_files(report, plots, method_of(manifest, run)))
    taken = [name for name, _ in files if (folder / name).exists()]
    if out and taken and not _tables_written_before(folder):
        raise InputError(
            f"{folder / taken[0]} is no part of a report, and would be overwritten. Name another folder."
        )
    for figure in folder.glob("figures/*"):
        if _OUR_FIGURE.fullmatch(figure.name) and figure.stem not in {plot.name for plot in plots}:
            figure.unlink(missing_ok=True)
    names = {table.name for table in report.tables} | {f"details/{table.name}" for table in report.details}
    for name in _tables_written_before(folder) - names:
        for suffix in _SUFFIXES:
            (folder / f"{name}.{suffix}").unlink(missing_ok=True)
    for name, content in files:
        write_atomically(folder / name, content)
    return folder


def _text_tables(report: Report) -> list[TextTable]:
    return [
        leaderboard_table(report),
        *(text_table(table, report.run) for table in report.tables),
        *(detail_text(table, report.run) for table in report.details),
    ]


def _files(
    report: Report, plots: Sequence["Plot"], method: Sequence[Paragraph]
) -> Iterator[tuple[str, str | bytes]]:
    # This file comes first, so that it names every table on disk even if writing stops halfway.
    yield "results.json", report.to_json()
    tables = _text_tables(report)
    for text in tables:
        yield f"{text.name}.md", as_markdown(text, report.run.provenance)
        yield f"{text.name}.tex", as_latex(text, report.run.provenance)
    yield "leaderboard.csv", leaderboard_csv(report)
    yield "leaderboard.json", report.leaderboard_json()
    for table in report.tables:
        yield f"{table.name}.csv", table_csv(table, report.run)
        yield f"{table.name}.json", report.table_json(table)
    for details in report.details:
        yield f"details/{details.name}.csv", detail_csv(details, report.run)
    for plot in plots:
        yield f"figures/{plot.name}.svg", plot.svg
        yield f"figures/{plot.name}.pdf", plot.pdf
    found = [*map(str, findings_of(report)), " ".join(reservations(report))]
    reduced = [f"Reduced run: {report.run.reduced}"] * bool(report.run.reduced)
    yield "text/findings.md", prose_as_markdown("Findings", ((text, ()) for text in (*found, *reduced)))
    yield "text/method.md", prose_as_markdown("Method", method)
    yield "text/method.tex", prose_as_latex(method)
    yield "index.html", as_html(report, tables, plots, method)


class _NamedTable(BaseModel):
    name: TableName


class _EarlierReport(BaseModel):
    tables: list[_NamedTable]
    details: tuple[_NamedTable, ...] = ()


def _tables_written_before(folder: Path) -> set[str]:
    try:
        earlier = _EarlierReport.model_validate_json((folder / "results.json").read_bytes())
    except (FileNotFoundError, ValidationError):
        return set()
    return {table.name for table in earlier.tables} | {f"details/{table.name}" for table in earlier.details}
