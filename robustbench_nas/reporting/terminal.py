"""Printing a report. A table that is too wide goes on below: no number is ever cut."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from robustbench_nas.reporting.cells import BLANK
from robustbench_nas.reporting.leaderboard_sheet import leaderboard_sheet
from robustbench_nas.reporting.sheet import Cell, Column, Sheet, one_line
from robustbench_nas.reporting.summary import RunResults
from robustbench_nas.reporting.table_sheet import table_sheet

_GUTTER = 2
_NARROWEST_NAME = 14
_ALERT = Style(color="yellow")
_BOLD = Style(bold=True)
_DIM = Style(dim=True)
_HEADING = Style(color="cyan", italic=True)

# Segments, because rich's Table would cut numbers short and has no headings.
_Line = list[Segment]


def print_tables(report: RunResults, console: Console) -> None:
    for table in report.tables:
        print_sheet(table_sheet(table, report.run), console)


def print_leaderboard(report: RunResults, console: Console) -> None:
    print_sheet(leaderboard_sheet(report), console, report.run.provenance)


@dataclass
class _Slot:
    """A column's place on the screen."""

    index: int
    column: Column
    width: int
    marks: int
    """The part of the width that is kept for marks, so that numbers line up."""

    def lines(self, cell: Cell, console: Console, style: Style | None) -> list[_Line]:
        """The cell in lines of this slot's width."""
        marks = f" {cell.marks}" if cell.marks else ""
        if self.column.numeric:
            return [
                [
                    Segment(_blanks(text, self.width - self.marks) + text, style),
                    Segment(marks.ljust(self.marks), _ALERT),
                ]
                for text in _wrap(cell.text, self.width - self.marks, console)
            ]
        # A name that has a warning is coloured whole, since its marks may wrap.
        return [
            [Segment(text, _ALERT if marks else style), Segment(_blanks(text, self.width))]
            for text in _wrap(cell.text + marks, self.width, console)
        ]


def _blanks(text: str, width: int) -> str:
    return " " * (width - cell_len(text))


def _wrap(text: str, width: int, console: Console) -> list[str]:
    text = one_line(text)
    if cell_len(text) <= width:
        return [text]
    return [line.plain.rstrip() for line in Text(text).wrap(console, max(1, width))]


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


def _row(
    cells: Sequence[Cell], panel: list[_Slot], console: Console, style: Style | None = None
) -> Iterator[_Line]:
    for parts in zip_longest(*(slot.lines(cells[slot.index], console, style) for slot in panel)):
        line = []
        for part, slot in zip(parts, panel, strict=True):
            line += [*(part or [Segment(" " * slot.width)]), Segment(" " * _GUTTER)]
        while line and not line[-1].text.strip():
            line.pop()
        yield line


def _paragraph(text: str, style: Style, console: Console) -> Iterator[_Line]:
    for number, line in enumerate(_wrap(text, console.width - _GUTTER, console)):
        yield [Segment(" " * _GUTTER + line if number else line, style)]


def _panel_lines(sheet: Sheet, panel: list[_Slot], console: Console) -> Iterator[_Line]:
    yield from _row([Cell(column.title) for column in sheet.columns], panel, console, _BOLD)
    yield [Segment("─" * _span(panel), _DIM)]
    figures = [slot.index for slot in panel if slot.column.block]
    for section in sheet.sections:
        rows = [row for row in section.rows if any(row[index] != BLANK for index in figures)]
        if rows:
            yield from _paragraph(section.heading, _HEADING, console)
        for row in rows:
            yield from _row(row, panel, console)


def _lines(sheet: Sheet, console: Console, provenance: Sequence[str]) -> Iterator[_Line]:
    yield []
    yield from _paragraph(sheet.title, _BOLD, console)
    for panel in _panels(sheet, console.width):
        yield []
        yield from _panel_lines(sheet, _unfold_titles(panel, console.width), console)
    yield []
    for alert in sheet.alerts:
        yield from _paragraph(alert, _ALERT, console)
    for note in (*sheet.notes, *provenance):
        yield from _paragraph(note, _DIM, console)


def print_sheet(sheet: Sheet, console: Console, provenance: Sequence[str] = ()) -> None:
    lines = _lines(sheet, console, provenance)
    console.print(Segments(segment for line in lines for segment in (*line, Segment.line())), crop=False)
