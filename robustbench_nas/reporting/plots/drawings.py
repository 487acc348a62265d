"""Drawings of a genotype."""

import math
from collections.abc import Sequence
from itertools import islice
from textwrap import shorten
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from robustbench_nas.core.genotype import AnyGenotype, DartsGenotype, Edge, Genotype, SpaceGenotype
from robustbench_nas.reporting.genotypes import in_words
from robustbench_nas.reporting.plots.canvas import new_figure, short
from robustbench_nas.reporting.tables.text_table import one_line

_MOST_LINES = 40
_LAYER_COLOURS = ("#eeeeee", "#dbe9f6", "#fde3c4")
_NODE = {"boxstyle": "circle,pad=0.3", "facecolor": "#dbe9f6", "edgecolor": "#2b6ca3"}
_LABEL = {"boxstyle": "round,pad=0.1", "facecolor": "white", "edgecolor": "none"}


def cell_drawings(genotype: Genotype) -> Figure:
    across = min(3, len(genotype.cells))
    down = math.ceil(len(genotype.cells) / across)
    figure = new_figure(max(3 * across, 6), 1.7 * down + 0.3)
    for number, cell in enumerate(genotype.cells, start=1):
        axes = figure.add_subplot(down, across, number)
        axes.set_title(f"Cell {number}, reducing" if cell.reduction else f"Cell {number}", fontsize=9)
        _draw(axes, cell.nodes)
    return figure


def drawing(genotype: AnyGenotype) -> Figure:
    """A network of the user's own space has no known shape, and is listed."""
    if isinstance(genotype, Genotype):
        return cell_drawings(genotype)
    if isinstance(genotype, DartsGenotype):
        return _darts_cells(genotype)
    return (
        _stages(genotype.model_dump()["values"]) if genotype.space.name == "residual" else _listing(genotype)
    )


def _darts_cells(genotype: DartsGenotype) -> Figure:
    figure = new_figure(8, 6)
    for number, (title, edges) in enumerate((("Normal", genotype.normal), ("Reducing", genotype.reduce)), 1):
        pairs = zip(edges[::2], edges[1::2], strict=True)
        nodes = [(), *([Edge(op=op, source=source) for op, source in pair] for pair in pairs)]
        axes = figure.add_subplot(2, 1, number)
        axes.set_title(f"{title} cell; nodes 0 and 1 are its inputs", fontsize=9)
        _draw(axes, nodes)
    return figure


def _stages(layout: dict[str, Any]) -> Figure:
    """Each layer is a bar from the image on the left to the head on the right, as high as it is wide."""
    figure, stages, left = new_figure(8, 2.8), layout["stages"], 0.0
    axes, widest = figure.subplots(), max(stage["width"] for stage in stages)
    for number, stage in enumerate(stages):
        opening = f"stem {layout['stem']}" if number == 0 else f"halve: {layout['downsampling']}"
        block = f"{layout['block']} {stage['kernel']}x{stage['kernel']}"
        layers = [
            (opening, 0),
            *[(block, 1)] * stage["blocks"],
            *[(stage["extra"], 2)] * (stage["extra"] != "none"),
        ]
        height = 0.45 + 0.55 * stage["width"] / widest
        for place, (name, kind) in enumerate(layers):
            axes.bar(left + place, height, 0.85, -height / 2, color=_LAYER_COLOURS[kind], edgecolor="#2b6ca3")
            axes.text(left + place, 0, short(name), rotation=90, ha="center", va="center", size=8)
        axes.text(left + (len(layers) - 1) / 2, -0.62, f"{stage['width']} wide", ha="center", size=8)
        left += len(layers) + 0.6
    axes.bar(left, 0.45, 0.85, -0.225, color=_LAYER_COLOURS[0], edgecolor="#2b6ca3")
    axes.text(left, 0, f"head: {layout['head']}", rotation=90, ha="center", va="center", size=8)
    axes.set_title(
        layout["activation"] + ", with squeeze-and-excitation" * layout["squeeze_excite"], fontsize=9
    )
    axes.set(ylim=(-0.7, 0.55))
    axes.set_axis_off()
    return figure


def _listing(genotype: SpaceGenotype) -> Figure:
    lines = [shorten(one_line(line), 100) for line in islice(in_words(genotype), _MOST_LINES)]
    figure = new_figure(7, 0.2 * len(lines) + 0.6)
    axes = figure.subplots()
    axes.text(0, 1, "\n".join(lines), va="top", linespacing=1.5)
    axes.set_axis_off()
    return figure


def _draw(axes: Axes, cell: Sequence[Sequence[Edge]]) -> None:
    """Nodes stand in a row, and an edge is an arch as high as it is long."""
    nodes, along = len(cell), [step / 24 for step in range(25)]
    heights = [0.0]
    for node, edges in enumerate(cell, start=1):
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
