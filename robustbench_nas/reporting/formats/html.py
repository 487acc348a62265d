"""The report as one page that works offline, and as a fragment for notebooks."""

from base64 import b64encode
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

from robustbench_nas.core.text import first_sentence, printable
from robustbench_nas.reporting.findings import findings_of, reservations
from robustbench_nas.reporting.method import Paragraph
from robustbench_nas.reporting.results.run_results import RunResults
from robustbench_nas.reporting.results.tables import describe_hardware
from robustbench_nas.reporting.tables.legend import heading
from robustbench_nas.reporting.tables.text_table import TextTable, one_line

if TYPE_CHECKING:
    from jinja2 import Environment

    from robustbench_nas.reporting.plots.canvas import Plot


def as_html(
    report: RunResults, tables: Sequence[TextTable], plots: Sequence["Plot"], method: Sequence[Paragraph]
) -> str:
    """`tables` starts with the leaderboard. A grid of several tables shows those before it."""
    own = len(report.tables) + 1
    return (
        _templates()
        .get_template("page.html.jinja")
        .render(
            run=report.run,
            findings=findings_of(report),
            reservations=list(reservations(report)),
            tables=[*tables[1:own], tables[0], *tables[own:]] if len(report.tables) > 1 else tables,
            plots=plots,
            method=method,
            warnings=_rows_by_warning(report),
            loud={code for ranking in report.leaderboard for row in ranking.rows for code in row.unreliable},
        )
    )


def as_notebook_html(tables: Sequence[TextTable]) -> str:
    """Returns a fragment without a script, whose styles reach nothing outside it."""
    return _templates().get_template("notebook.html.jinja").render(tables=tables)


def _rows_by_warning(report: RunResults) -> dict[str, dict[str, list[str]]]:
    """Returns the rows that have each code and message. A table's notes give only one example of a code."""
    by_code: dict[str, dict[str, list[str]]] = {}
    for ranking in report.leaderboard:
        for row in ranking.rows:
            name = f"{row.name} ({heading(ranking.setting)})"
            for warning in row.warnings:
                by_code.setdefault(warning.code, {}).setdefault(warning.message, []).append(name)
    return by_code


@cache
def _templates() -> "Environment":
    import jinja2  # Commands that only print need none of it.

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("robustbench_nas.reporting", "formats"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters.update(
        one_line=one_line,
        printable=printable,
        hardware=describe_hardware,
        base64=lambda content: b64encode(content).decode(),
        first_sentence=first_sentence,
    )
    templates.tests["opens_its_table"] = lambda name: name.startswith("intervals-")
    return templates
