"""A table as people read it: plain text that each format lays out and escapes in its own way."""

from dataclasses import dataclass

from robustbench_nas.core.text import printable


def one_line(text: str) -> str:
    return text if text.isprintable() else printable(text.replace("\n", " "))


@dataclass(frozen=True)
class Cell:
    text: str
    marks: str = ""
    """Points to the notes that explain the cell's warnings."""

    def __str__(self) -> str:
        return f"{self.text} {self.marks}" if self.marks else self.text


@dataclass(frozen=True)
class Header:
    """A column's title, and how the column is set."""

    title: str
    numeric: bool = True
    block: str | None = None
    """A narrow page keeps a block's columns together. None names the row, so it is always repeated."""


@dataclass(frozen=True)
class Section:
    heading: str
    rows: list[list[Cell]]


@dataclass(frozen=True)
class TextTable:
    title: str
    headers: list[Header]
    sections: list[Section]
    reduced: str | None
    warnings: list[str]
    notes: list[str]

    @property
    def alerts(self) -> list[str]:
        """What a reader must not miss."""
        return [f"Reduced run: {self.reduced}", *self.warnings] if self.reduced else self.warnings
