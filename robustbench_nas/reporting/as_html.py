"""The whole report as one page that works offline."""

from collections.abc import Iterator, Sequence
from html import escape

from robustbench_nas.reporting.cells import heading
from robustbench_nas.reporting.sheet import Cell, Column, Sheet, one_line
from robustbench_nas.reporting.summary import Report

_STYLE = """
:root { color-scheme: light dark; --alert: #a33c00; --rule: #8886; }
@media (prefers-color-scheme: dark) { :root { --alert: #ffb066; } }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; }
h2 { margin-top: 2.5rem; }
li, p { overflow-wrap: anywhere; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .6rem; text-align: left; border-bottom: 1px solid var(--rule); }
tbody th { padding-top: .8rem; font-style: italic; }
.number { text-align: right; }
td.number { white-space: nowrap; }
.alert { color: var(--alert); font-weight: 600; }
"""


def _text(text: str) -> str:
    return escape(one_line(text))


def _cell(cell: Cell, column: Column, tag: str) -> str:
    marks = f' <sup class="alert">{cell.marks}</sup>' if cell.marks else ""
    style = ' class="number"' if column.numeric else ""
    return f"<{tag}{style}>{_text(cell.text)}{marks}</{tag}>"


def _row(cells: Sequence[Cell], sheet: Sheet, tag: str = "td") -> str:
    return f"<tr>{''.join(_cell(*pair, tag) for pair in zip(cells, sheet.columns, strict=True))}</tr>"


def _sheet(sheet: Sheet) -> Iterator[str]:
    yield f'<h2>{_text(sheet.title)}</h2>\n<div class="scroll"><table>'
    yield f"<thead>{_row([Cell(column.title) for column in sheet.columns], sheet, 'th')}</thead>"
    for section in sheet.sections:
        yield f'<tbody><tr><th colspan="{len(sheet.columns)}">{_text(section.heading)}</th></tr>'
        yield from (_row(row, sheet) for row in section.rows)
        yield "</tbody>"
    yield "</table></div>\n<ul>"
    yield from (f'<li class="alert">{_text(alert)}</li>' for alert in sheet.alerts)
    yield from (f"<li>{_text(note)}</li>" for note in sheet.notes)
    yield "</ul>"


def _all_warnings(report: Report) -> Iterator[str]:
    """Each row's own messages, of which a table's notes give one example."""
    by_code: dict[str, dict[str, list[str]]] = {}
    for ranking in report.leaderboard:
        for entry in ranking.rows:
            name = f"{entry.network} + {entry.defense} ({heading(ranking.setting)})"
            for warning in entry.warnings:
                by_code.setdefault(warning.code, {}).setdefault(warning.message, []).append(name)
    yield "<h2>Warnings</h2>"
    if not by_code:
        yield "<p>There are none.</p>"
    for code, messages in by_code.items():
        yield f'<h3 class="alert">{_text(code)}</h3>\n<dl>'
        for message, rows in messages.items():
            yield f"<dt>{_text(message)}</dt><dd>{_text('; '.join(rows))}</dd>"
        yield "</dl>"


def as_html(report: Report, sheets: Sequence[Sheet]) -> str:
    run = report.run
    title = _text(f"{run.grid} ({run.profile})" if run.profile else run.grid)
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{title}</title>\n<style>{_STYLE}</style>\n</head>\n<body>\n<h1>{title}</h1>",
            *(f"<p>{_text(line)}</p>" for line in run.provenance),
            *(line for sheet in sheets for line in _sheet(sheet)),
            *_all_warnings(report),
            "</body>\n</html>\n",
        ]
    )
