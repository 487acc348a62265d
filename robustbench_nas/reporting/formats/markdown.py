"""A table as Markdown."""

import re
from collections.abc import Iterable, Sequence

from tabulate import tabulate

from robustbench_nas.reporting.tables.text_table import TextTable, one_line


def _escape(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", one_line(text))


def as_markdown(table: TextTable, provenance: Sequence[str]) -> str:
    rows = []
    for section in table.sections:
        rows.append([f"**{_escape(section.heading)}**", *[""] * (len(table.headers) - 1)])
        rows += ([_escape(str(cell)) for cell in row] for row in section.rows)
    grid = tabulate(
        rows,
        headers=[_escape(header.title) for header in table.headers],
        tablefmt="pipe",
        colalign=["right" if header.numeric else "left" for header in table.headers] if rows else None,
        disable_numparse=True,
    )
    notes = [f"- **{_escape(alert).strip()}**" for alert in table.alerts]
    notes += (f"- {_escape(note)}" for note in (*table.all_notes, *provenance))
    return "\n".join([f"## {_escape(table.title)}", "", grid, "", *notes, ""])


def prose_as_markdown(title: str, paragraphs: Iterable[tuple[str, Sequence[str]]]) -> str:
    """Each paragraph may end in a list."""
    blocks = [f"## {title}"]
    for text, items in paragraphs:
        blocks += filter(None, [_escape(text), "\n".join(f"- {_escape(item)}" for item in items)])
    return "\n\n".join(blocks) + "\n"
