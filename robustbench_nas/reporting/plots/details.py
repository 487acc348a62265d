"""Accuracy against eps, success against passes, and confusion under attack."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from robustbench_nas.reporting.details.table import DetailRow
from robustbench_nas.reporting.plots.canvas import Looks, add_legend, new_figure, short, use_log_x
from robustbench_nas.reporting.tables.text_table import one_line

_NEARLY_NONE = 0.02
_MATRICES_A_LINE = 3
_MOST_TICKS, _MOST_NAMES = 10, 20


def accuracy_by_eps(rows: Sequence[DetailRow], looks: Looks) -> Figure:
    figure = new_figure(7, 3.6)
    axes, handles, ends = figure.subplots(), [], [0.0]
    for row in rows:
        assert row.curve is not None
        x, y, color = np.array(row.curve.x), np.array(row.curve.y), looks.of(row.name).colour
        handles += axes.step(x, 100 * y, where="post", color=color, linestyle="--" if row.warnings else "-")
        if row.curve.upper:
            axes.fill_between(x, 100 * y, 100 * np.array(row.curve.upper), color=color, alpha=0.15, lw=0)
        for eps, accuracy in row.curve.checks:
            axes.plot(eps, 100 * accuracy, "o", color=color, markersize=4)
        ends += [
            x[min(int((y > _NEARLY_NONE).sum()), len(x) - 1)],
            *(eps for eps, _ in row.curve.checks),
        ]
    axes.set(xlabel="ε", ylabel="Robust accuracy (%)", xlim=(0, 1.05 * max(ends) or 1), ylim=(0, 100))
    add_legend(figure, handles, [row.name for row in rows])
    return figure


def success_by_passes(rows: Sequence[DetailRow], _: Looks) -> Figure:
    figure = new_figure(7, 3.6)
    axes = figure.subplots()
    for row in rows:
        assert row.curve is not None
        axes.step(row.curve.x, 100 * np.array(row.curve.y), where="post", marker="|", markevery=[-1])
    axes.set(xlabel="Forward and backward passes of an image", ylabel="Correct images broken (%)")
    use_log_x(axes)
    axes.set_ylim(bottom=0)
    add_legend(figure, axes.lines, [row.name for row in rows])
    return figure


def confusions(rows: Sequence[DetailRow], _: Looks) -> Figure:
    across, down = min(len(rows), _MATRICES_A_LINE), -(-len(rows) // _MATRICES_A_LINE)
    figure = new_figure(1.2 + 2.7 * max(across, 1.5), 0.4 + 2.9 * down)
    for place, row in enumerate(rows, start=1):
        axes, counts = figure.add_subplot(down, across, place), np.array(row.confusion)
        percentages = 100 * counts / counts.sum(1, keepdims=True).clip(min=1)
        image = axes.imshow(percentages, "Blues", vmin=0, vmax=100, interpolation="none")
        axes.set(title=short(row.name), xlabel="Answer under attack", ylabel="True class")
        for axis in (axes.xaxis, axes.yaxis):
            if len(row.class_names) == len(counts) <= _MOST_NAMES:
                axis.set_ticks(range(len(counts)), [one_line(name)[:16] for name in row.class_names], size=7)
                axes.tick_params("x", labelrotation=90)
            else:
                axis.set_major_locator(MaxNLocator(_MOST_TICKS + 1, integer=True))
    figure.colorbar(image, ax=figure.axes, label="Percent of the class", shrink=0.8)
    return figure
