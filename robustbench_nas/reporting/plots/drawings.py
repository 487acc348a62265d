"""Drawings of a genotype."""

import math
from itertools import islice
from textwrap import shorten

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from robustbench_nas.core.genotype import Cell, DartsGenotype, Genotype, SpaceGenotype
from robustbench_nas.reporting.genotypes import in_words
from robustbench_nas.reporting.plots.canvas import new_figure, short
from robustbench_nas.reporting.tables.text_table import one_line

_MOST_LINES = 40
_NODE = {"boxstyle": "circle,pad=0.3", "facecolor": "#dbe9f6", "edgecolor": "#2b6ca3"}
_LABEL = {"boxstyle": "round,pad=0.1", "facecolor": "white", "edgecolor": "none"}


def cell_drawings(genotype: Genotype) -> Figure:
    across = min(3, len(genotype.cells))
    down = math.ceil(len(genotype.cells) / across)
    figure = new_figure(max(3 * across, 6), 1.7 * down + 0.3)
    for number, cell in enumerate(genotype.cells, start=1):
        axes = figure.add_subplot(down, across, number)
        axes.set_title(f"Cell {number}, reducing" if cell.reduction else f"Cell {number}", fontsize=9)
        _draw(axes, cell)
    return figure


def listing(genotype: DartsGenotype | SpaceGenotype) -> Figure:
    lines = [shorten(one_line(line), 100) for line in islice(in_words(genotype), _MOST_LINES)]
    figure = new_figure(7, 0.2 * len(lines) + 0.6)
    axes = figure.subplots()
    axes.text(0, 1, "\n".join(lines), va="top", linespacing=1.5)
    axes.set_axis_off()
    return figure


def _draw(axes: Axes, cell: Cell) -> None:
    """Nodes stand in a row, and an edge is an arch as high as it is long."""
    nodes, along = len(cell.nodes), [step / 24 for step in range(25)]
    heights = [0.0]
    for node, edges in enumerate(cell.nodes, start=1):
        for edge in edges:
            length = node - edge.source
            # Neighbouring lengths go to opposite sides, which keeps their labels apart.
            height = (0.5 + 0.7 * ((length - 1) // 2)) * (1 if length % 2 else -1)
            xs = [edge.source + length * fraction for fraction in along]
            axes.plot(
                xs, [height * math.sin(math.pi * fraction) for fraction in along], color="#555", linewidth=1
            )
            axes.text(
                edge.source + length / 2,
                height,
                short(edge.op),
                ha="center",
                va="center",
                bbox=_LABEL,
                size=8,
            )
            heights.append(height)
    for node in range(nodes + 1):
        axes.text(node, 0, str(node), ha="center", va="center", bbox=_NODE)
    reach = max(1.2, *map(abs, heights)) + 0.2
    axes.set(xlim=(-0.3, nodes + 0.3), ylim=(-reach, reach))
    axes.set_axis_off()
