"""A table as people read it: plain text that each format lays out and escapes in its own way."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from robustbench_nas.core.text import printable


def one_line(text: str) -> str:
    return text if text.isprintable() else printable(text.replace("\n", " "))


class Score(NamedTuple):
    value: float
    """The score's value, of which higher is better."""
    conditions: Hashable
    """Scores compare only where these are equal."""


@dataclass(frozen=True)
class Cell:
    text: str
    marks: str = ""
    """The marks that point to the notes on the cell's warnings."""
    score: Score | None = None
    """The cell's score, which only a measured accuracy has."""
    is_loud: bool = False
    """Whether its row is unreliable, so that its marks must catch the eye."""

    def __str__(self) -> str:
        return f"{self.text} {self.marks}" if self.marks else self.text


@dataclass(frozen=True)
class Header:
    """A column's title, and how the column is set."""

    title: str
    numeric: bool = True
    block: str | None = None
    """A narrow page keeps a block's columns together. A column with no block names the row, and repeats."""


@dataclass(frozen=True)
class Section:
    heading: str
    rows: list[list[Cell]]

    def best_cells(self) -> set[tuple[int, int]]:
        """Returns the row and column of each best score in a column. A score needs a rival to be best."""
        rivals: dict[tuple[int, Hashable], dict[int, float]] = {}
        for row, cells in enumerate(self.rows):
            for column, cell in enumerate(cells):
                if cell.score:
                    rivals.setdefault((column, cell.score.conditions), {})[row] = cell.score.value
        best = set()
        for (column, _), values in rivals.items():
            if len(values) > 1:
                top = max(values.values())
                best |= {(row, column) for row, value in values.items() if value == top}
        return best


class QuietWarning(NamedTuple):
    mark: str
    code: str
    note: str


@dataclass(frozen=True)
class TextTable:
    title: str
    headers: list[Header]
    sections: list[Section]
    reduced: str | None
    warnings: list[str]
    """Those of unreliable rows and of failures."""
    notes: list[str]
    name: str = "table"
    """The stem of its files, and its label in LaTeX."""
    caption: str | None = None
    latex_caption: str | None = None
    quiet: tuple[QuietWarning, ...] = ()

    @property
    def alerts(self) -> list[str]:
        """What a reader must not miss."""
        return [f"Reduced run: {self.reduced}", *self.warnings] if self.reduced else self.warnings

    @property
    def all_notes(self) -> list[str]:
        """The notes of a table that stands alone, and so must explain its own marks."""
        return [*(warning.note for warning in self.quiet), *self.notes]
