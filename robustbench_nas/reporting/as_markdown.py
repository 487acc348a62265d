"""A sheet as Markdown."""

import re
from collections.abc import Sequence

from tabulate import tabulate

from robustbench_nas.reporting.sheet import Sheet, one_line


def _escape(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", one_line(text))


def as_markdown(sheet: Sheet, provenance: Sequence[str]) -> str:
    rows = []
    for section in sheet.sections:
        rows.append([f"**{_escape(section.heading)}**", *[""] * (len(sheet.columns) - 1)])
        rows += ([_escape(str(cell)) for cell in row] for row in section.rows)
    table = tabulate(
        rows,
        headers=[_escape(column.title) for column in sheet.columns],
        tablefmt="pipe",
        colalign=["right" if column.numeric else "left" for column in sheet.columns] if rows else None,
        disable_numparse=True,
    )
    notes = [f"- **{_escape(alert).strip()}**" for alert in sheet.alerts]
    notes += (f"- {_escape(note)}" for note in (*sheet.notes, *provenance))
    return "\n".join([f"## {_escape(sheet.title)}", "", table, "", *notes, ""])
