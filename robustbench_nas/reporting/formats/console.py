"""A table in the terminal. Columns that don't fit go on below, so that no number is ever cut."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from robustbench_nas.reporting.tables.legend import BLANK
from robustbench_nas.reporting.tables.text_table import Cell, Header, TextTable, one_line

_GUTTER = 2
_NARROWEST_NAME = 14
_ALERT = Style(color="yellow")
_BOLD = Style(bold=True)
_DIM = Style(dim=True)
_HEADING = Style(color="cyan", italic=True)

# Lines are built from segments, because rich's Table would cut numbers short and has no headings.
_Line = list[Segment]


@dataclass
class _Slot:
    """A column's place on the screen."""

    index: int
    header: Header
    width: int
    marks: int
    """The part of the width that is kept for marks, so that numbers line up."""

    def lines(self, cell: Cell, console: Console, style: Style | None) -> list[_Line]:
        """Returns the cell in lines of this slot's width."""
        marks = f" {cell.marks}" if cell.marks else ""
        alert = _ALERT if cell.is_loud else _DIM
        if self.header.numeric:
            return [
                [
                    Segment(_blanks(text, self.width - self.marks) + text, style),
                    Segment(marks.ljust(self.marks), alert),
                ]
                for text in _wrap(cell.text, self.width - self.marks, console)
            ]
        # The name of an unreliable row is coloured whole, since its marks may wrap.
        return [
            [Segment(text, _ALERT if marks and cell.is_loud else style), Segment(_blanks(text, self.width))]
            for text in _wrap(cell.text + marks, self.width, console)
        ]


def _blanks(text: str, width: int) -> str:
    return " " * (width - cell_len(text))


def _wrap(text: str, width: int, console: Console) -> list[str]:
    text = one_line(text)
    if cell_len(text) <= width:
        return [text]
    return [line.plain.rstrip() for line in Text(text).wrap(console, max(1, width))]


def _slot(index: int, table: TextTable) -> _Slot:
    header = table.headers[index]
    cells = [row[index] for section in table.sections for row in section.rows]
    marks = max((len(cell.marks) + 1 for cell in cells if cell.marks and header.numeric), default=0)
    texts = [cell.text if header.numeric else str(cell) for cell in cells] + header.title.split(" ")
    return _Slot(index, header, max(1, *(cell_len(one_line(text)) for text in texts)) + marks, marks)


def _span(slots: Sequence[_Slot]) -> int:
    return sum(slot.width + _GUTTER for slot in slots) - _GUTTER


def _fold_names(names: list[_Slot], results: Sequence[_Slot], width: int) -> bool:
    """Wrap long names if that lets these columns fit the screen. Returns whether they fit."""
    narrowest = [replace(slot, width=min(slot.width, _NARROWEST_NAME)) for slot in names]
    if _span([*narrowest, *results]) > width:
        return False
    while _span([*names, *results]) > width:
        max(names, key=lambda slot: slot.width).width -= 1
    return True


def _panels(table: TextTable, width: int) -> list[list[_Slot]]:
    """Split the columns into panels that fit the screen. Each starts with those that name the rows."""
    slots = [_slot(index, table) for index in range(len(table.headers))]
    names = [slot for slot in slots if slot.header.block is None]
    results = slots[len(names) :]
    if _fold_names(names, results, width):
        return [slots]
    blocks: dict[str | None, list[_Slot]] = {}
    for slot in results:
        blocks.setdefault(slot.header.block, []).append(slot)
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
        replace(slot, width=max(slot.width, cell_len(one_line(slot.header.title)) + slot.marks))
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


def _panel_lines(table: TextTable, panel: list[_Slot], console: Console) -> Iterator[_Line]:
    yield from _row([Cell(header.title) for header in table.headers], panel, console, _BOLD)
    yield [Segment("─" * _span(panel), _DIM)]
    results = [slot.index for slot in panel if slot.header.block]
    for section in table.sections:
        rows = [row for row in section.rows if any(row[index] != BLANK for index in results)]
        if rows:
            yield from _paragraph(section.heading, _HEADING, console)
        for row in rows:
            yield from _row(row, panel, console)


def _lines(table: TextTable, console: Console, provenance: Sequence[str]) -> Iterator[_Line]:
    yield []
    yield from _paragraph(table.title, _BOLD, console)
    for panel in _panels(table, console.width):
        yield []
        yield from _panel_lines(table, _unfold_titles(panel, console.width), console)
    yield []
    for alert in table.alerts:
        yield from _paragraph(alert, _ALERT, console)
    for note in (*table.all_notes, *provenance):
        yield from _paragraph(note, _DIM, console)


def print_table(table: TextTable, console: Console, provenance: Sequence[str] = ()) -> None:
    lines = _lines(table, console, provenance)
    console.print(Segments(segment for line in lines for segment in (*line, Segment.line())), crop=False)
