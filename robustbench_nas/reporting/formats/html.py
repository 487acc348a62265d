"""The whole report as one page that works offline."""

import re
from base64 import b64encode
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

from robustbench_nas.core.text import printable
from robustbench_nas.reporting.results.run_results import RunInfo, RunResults
from robustbench_nas.reporting.results.tables import describe_hardware
from robustbench_nas.reporting.tables.legend import heading
from robustbench_nas.reporting.tables.text_table import Cell, Header, TextTable, one_line

if TYPE_CHECKING:
    from robustbench_nas.reporting.plots.canvas import Plot


def _text(text: str) -> str:
    return escape(one_line(text))


def _cell(cell: Cell, column: Header, tag: str) -> str:
    marks = f' <sup class="alert">{cell.marks}</sup>' if cell.marks else ""
    style = ' class="number"' if column.numeric else ""
    return f"<{tag}{style}>{_text(cell.text)}{marks}</{tag}>"


def _row(cells: Sequence[Cell], table: TextTable, tag: str = "td") -> str:
    return f"<tr>{''.join(_cell(*pair, tag) for pair in zip(cells, table.headers, strict=True))}</tr>"


def _table(table: TextTable, anchor: str) -> Iterator[str]:
    yield f'<h2 id="{anchor}">{_text(table.title)}</h2>\n<div class="scroll"><table>'
    yield f"<thead>{_row([Cell(column.title) for column in table.headers], table, 'th')}</thead>"
    for section in table.sections:
        yield f'<tbody><tr><th colspan="{len(table.headers)}">{_text(section.heading)}</th></tr>'
        yield from (_row(row, table) for row in section.rows)
        yield "</tbody>"
    yield "</table></div>\n<ul>"
    yield from (f'<li class="alert">{_text(alert)}</li>' for alert in table.alerts)
    yield from (f"<li>{_text(note)}</li>" for note in table.notes)
    yield "</ul>"


def _all_warnings(report: RunResults) -> Iterator[str]:
    """Each row's own messages, of which a table's notes give one example."""
    by_code: dict[str, dict[str, list[str]]] = {}
    for ranking in report.leaderboard:
        for entry in ranking.rows:
            name = f"{entry.name} ({heading(ranking.setting)})"
            for warning in entry.warnings:
                by_code.setdefault(warning.code, {}).setdefault(warning.message, []).append(name)
    yield '<h2 id="warnings">Warnings</h2>'
    if not by_code:
        yield "<p>There are none.</p>"
    for code, messages in by_code.items():
        yield f'<h3 class="alert">{_text(code)}</h3>\n<dl>'
        for message, rows in messages.items():
            yield f"<dt>{_text(message)}</dt><dd>{_text('; '.join(rows))}</dd>"
        yield "</dl>"


def _figures(plots: Sequence["Plot"]) -> Iterator[str]:
    yield '<h2 id="figures">Figures</h2>'
    yield "<p>Each is also in the folder figures/, as SVG and PDF.</p>" if plots else "<p>None yet.</p>"
    for plot in plots:
        # As an image, an SVG keeps its ids to itself and can run nothing.
        source, caption = f"data:image/svg+xml;base64,{b64encode(plot.svg).decode()}", _text(plot.caption)
        yield f'<figure><div class="scroll"><img src="{source}" alt="{caption}"></div>'
        yield f"<figcaption>{caption} ({_text(plot.name)})</figcaption></figure>"


def _reproducing(run: RunInfo) -> Iterator[str]:
    yield '<h2 id="reproduce">How to reproduce this</h2>'
    yield f"<pre>{_text(run.command)}</pre>"
    yield "<p>On the same kind of hardware, with the same versions, it gives the same accuracies.</p>\n<ul>"
    for environment in run.environments:
        versions = ", ".join(f"{name} {version}" for name, version in environment.versions.items())
        yield f"<li>{_text(describe_hardware(environment))}: {_text(versions)}</li>"
    yield "</ul>"
    if run.grid_text:
        grid = escape(printable(run.grid_text.expandtabs()))
        yield f"<details><summary>The grid file</summary><pre>{grid}</pre></details>"


def _asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def as_notebook_html(report: RunResults, tables: Sequence[TextTable]) -> str:
    """A fragment without a script, whose styles reach nothing outside it."""
    lines = [line for table in tables for line in _table(table, "")]
    body = "\n".join(lines).replace(' id=""', "")
    return f'<div class="rbnas-report"><style>{_asset("notebook.css")}</style>{body}</div>'


def as_html(report: RunResults, tables: Sequence[TextTable], plots: Sequence["Plot"]) -> str:
    run = report.run
    title = _text(f"{run.grid} ({run.profile})" if run.profile else run.grid)
    links = {
        f"sheet{number}": re.split(r"(?<!Fig)\. ", table.title)[0] for number, table in enumerate(tables)
    }
    links |= {"warnings": "Warnings", "figures": "Figures", "reproduce": "How to reproduce this"}
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{title}</title>\n<style>\n{_asset('page.css')}</style>\n</head>\n<body>",
            f"<h1>{title}</h1>\n<nav>",
            *(f'<a href="#{target}">{_text(name)}</a>' for target, name in links.items()),
            "</nav>",
            *(line for number, table in enumerate(tables) for line in _table(table, f"sheet{number}")),
            *_all_warnings(report),
            *_figures(plots),
            *_reproducing(run),
            f"<script>\n{_asset('page.js')}</script>\n</body>\n</html>\n",
        ]
    )
