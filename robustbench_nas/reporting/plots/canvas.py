"""What every figure shares: its style, its legend, and its files."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from textwrap import fill
from typing import Any, NamedTuple

from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator

from robustbench_nas.reporting.tables.text_table import one_line

# Names are users' text, not formulas; a fixed salt makes equal results give equal files.
_STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "rbnas",
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
MARKERS = "osD^vP*X<>"
_COLOURS, _DASHES = 10, ("-", "--", ":", "-.")
MOST_LOOKS = _COLOURS * len(_DASHES)
_CHARACTERS_AN_INCH = 18


@dataclass(frozen=True)
class Plot:
    name: str
    """The stem of its files' names."""
    caption: str
    svg: bytes
    pdf: bytes
    table: str | None = None
    """The name of the table that it belongs to."""


class Look(NamedTuple):
    colour: str
    marker: str
    dashes: str

    @classmethod
    def numbered(cls, number: int) -> "Look":
        turn, colour = divmod(number, _COLOURS)
        return cls(f"C{colour}", MARKERS[(colour + turn) % len(MARKERS)], _DASHES[turn % len(_DASHES)])


class Looks(dict[str, Look]):
    """Each row's look, by its name, so that it is the same in every figure of a report."""

    def __missing__(self, name: str) -> Look:
        return self.setdefault(name, Look.numbered(len(self)))

    def of(self, name: str) -> Look:
        return self[name.removesuffix(" (failed)").removesuffix(" + pretrained")]


@contextmanager
def styled() -> Iterator[None]:
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def new_figure(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")


def use_log_x(axes: Axes) -> None:
    """Makes the x axis logarithmic, without the usual formulas, which our style would show as source."""
    axes.set_xscale("log")
    axes.tick_params(which="minor", labelbottom=False)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def short(text: str) -> str:
    return fill(one_line(text), 36, max_lines=4, placeholder="...")


def add_legend(figure: Figure, handles: Sequence[Artist], labels: Sequence[str]) -> None:
    # The labels are set afterwards, since matplotlib leaves out a label that starts with an underscore.
    legend = figure.legend(handles, ["x"] * len(handles), loc="outside right center", frameon=False)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(short(label))


def svg_of(figure: Figure) -> bytes:
    return _saved(figure, "svg", {"Date": None})


def finished(
    figure: Figure, name: str, caption: str, alerts: Sequence[str], table: str | None = None
) -> Plot:
    """Save a figure with its alerts printed on it, since it may be shown without its table."""
    if alerts:
        width = int(_CHARACTERS_AN_INCH * figure.get_figwidth())
        figure.supxlabel(
            "\n".join(fill(one_line(alert), width, max_lines=3) for alert in alerts), fontsize=6.5
        )
    svg = svg_of(figure)
    figure.set_layout_engine("none")  # The first file has fixed the layout.
    return Plot(name, caption, svg, _saved(figure, "pdf", {"CreationDate": None}), table)


def _saved(figure: Figure, kind: str, metadata: dict[str, Any]) -> bytes:
    output = io.BytesIO()
    figure.savefig(output, format=kind, metadata=metadata)
    return output.getvalue()
