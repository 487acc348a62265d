"""Printing a report. A table that is too wide goes on below: no number is ever cut."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from robustbench_nas.reporting.cells import BLANK
from robustbench_nas.reporting.leaderboard_sheet import leaderboard_sheet
from robustbench_nas.reporting.sheet import Cell, Column, Sheet, one_line
from robustbench_nas.reporting.summary import Report
from robustbench_nas.reporting.table_sheet import table_sheet

_GUTTER = 2
_NARROWEST_NAME = 14
_ALERT = "yellow"


def print_tables(report: Report, console: Console) -> None:
    for table in report.tables:
        _print_sheet(table_sheet(table, report.run), console)


def print_leaderboard(report: Report, console: Console) -> None:
    _print_sheet(leaderboard_sheet(report), console, report.run.provenance)


@dataclass
class _Slot:
    """A column's place on the screen."""

    index: int
    column: Column
    width: int
    marks: int
    """The part of the width that is kept for marks, so that numbers line up."""

    def lines(self, cell: Cell, console: Console) -> list[Text]:
        text = Text(one_line(cell.text))
        marks = Text(f" {cell.marks}" if cell.marks else "", _ALERT)
        if self.column.numeric:
            marks.pad_right(self.marks - len(marks))
        text.append_text(marks)
        lines = [text] if text.cell_len <= self.width else list(text.wrap(console, self.width))
        for line in lines:
            if len(lines) > 1:
                line.rstrip()
            (line.pad_left if self.column.numeric else line.pad_right)(self.width - line.cell_len)
        return lines


def _slot(index: int, sheet: Sheet) -> _Slot:
    column = sheet.columns[index]
    cells = [row[index] for section in sheet.sections for row in section.rows]
    marks = max((len(cell.marks) + 1 for cell in cells if cell.marks and column.numeric), default=0)
    texts = [cell.text if column.numeric else str(cell) for cell in cells] + column.title.split(" ")
    return _Slot(index, column, max(1, *(cell_len(one_line(text)) for text in texts)) + marks, marks)


def _span(slots: Sequence[_Slot]) -> int:
    return sum(slot.width + _GUTTER for slot in slots) - _GUTTER


def _fold_names(names: list[_Slot], figures: Sequence[_Slot], width: int) -> bool:
    """Wrap long names if that lets these columns fit the screen. Returns whether they fit."""
    narrowest = [replace(slot, width=min(slot.width, _NARROWEST_NAME)) for slot in names]
    if _span([*narrowest, *figures]) > width:
        return False
    while _span([*names, *figures]) > width:
        max(names, key=lambda slot: slot.width).width -= 1
    return True


def _panels(sheet: Sheet, width: int) -> list[list[_Slot]]:
    """The columns in runs that fit the screen, each led by those that name the rows."""
    slots = [_slot(index, sheet) for index in range(len(sheet.columns))]
    names = [slot for slot in slots if slot.column.block is None]
    figures = slots[len(names) :]
    if _fold_names(names, figures, width):
        return [slots]
    blocks: dict[str | None, list[_Slot]] = {}
    for slot in figures:
        blocks.setdefault(slot.column.block, []).append(slot)
    pieces = []
    for block in blocks.values():
        pieces += [block] if _fold_names(names, block, width) else [[slot] for slot in block]
    for piece in pieces:
        _fold_names(names, piece, width)
    panels = [names.copy()]
    for piece in pieces:
        if _span(panels[-1] + piece) > width and len(panels[-1]) > len(names):
            panels.append(names.copy())
        panels[-1] += piece
    return panels


def _unfold_titles(panel: list[_Slot], width: int) -> list[_Slot]:
    roomy = [
        replace(slot, width=max(slot.width, cell_len(one_line(slot.column.title)) + slot.marks))
        for slot in panel
    ]
    return roomy if _span(roomy) <= width else panel


def _row(cells: Sequence[Cell], panel: list[_Slot], console: Console) -> Iterator[Text]:
    for parts in zip_longest(*(slot.lines(cells[slot.index], console) for slot in panel)):
        padded = (part or Text(" " * slot.width) for part, slot in zip(parts, panel, strict=True))
        yield Text(" " * _GUTTER).join(padded)


def _paragraph(text: str, style: str, console: Console, indent: int = 0) -> Iterator[Text]:
    for number, line in enumerate(Text(one_line(text), style).wrap(console, max(1, console.width - indent))):
        line.pad_left(indent if number else 0)
        yield line


def _panel_lines(sheet: Sheet, panel: list[_Slot], console: Console) -> Iterator[Text]:
    for line in _row([Cell(column.title) for column in sheet.columns], panel, console):
        line.stylize("bold")
        yield line
    yield Text(("-" if console.options.ascii_only else "─") * _span(panel), "dim")
    figures = [slot.index for slot in panel if slot.column.block]
    for section in sheet.sections:
        rows = [row for row in section.rows if any(row[index] != BLANK for index in figures)]
        if rows:
            yield from _paragraph(section.heading, "italic cyan", console)
        for row in rows:
            yield from _row(row, panel, console)


def _lines(sheet: Sheet, console: Console, provenance: Sequence[str]) -> Iterator[Text]:
    yield Text()
    yield from _paragraph(sheet.title, "bold", console)
    for panel in _panels(sheet, console.width):
        yield Text()
        yield from _panel_lines(sheet, _unfold_titles(panel, console.width), console)
    yield Text()
    for alert in sheet.alerts:
        yield from _paragraph(alert, _ALERT, console, indent=2)
    for note in (*sheet.notes, *provenance):
        yield from _paragraph(note, "dim", console, indent=2)


def _print_sheet(sheet: Sheet, console: Console, provenance: Sequence[str] = ()) -> None:
    for line in _lines(sheet, console, provenance):
        line.rstrip()
        console.print(line, soft_wrap=True)
