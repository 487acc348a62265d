"""Regret curves, one panel a problem."""

import math

from matplotlib.axes import Axes

from robustbench_nas.reporting.plots.canvas import add_legend, new_figure, short, styled, svg_of
from robustbench_nas.strategies.comparison.results import CONTROL, Comparison, ProblemResult


def curves_svg(comparison: Comparison) -> bytes:
    across = min(len(comparison.problems), 2)
    down = math.ceil(len(comparison.problems) / across)
    with styled():
        figure = new_figure(4 * across + 2, 3 * down)
        for number, problem in enumerate(comparison.problems, start=1):
            _draw(figure.add_subplot(down, across, number), problem)
        add_legend(figure, figure.axes[0].lines, list(comparison.overall))
        return svg_of(figure)


def _draw(axes: Axes, problem: ProblemResult) -> None:
    for name, curve in problem.curves.items():
        trials, points = list(curve), curve.values()
        (line,) = axes.plot(
            trials, [100 * point.mean for point in points], "k.--" if name == CONTROL else ".-"
        )
        low, high = [100 * point.low for point in points], [100 * point.high for point in points]
        axes.fill_between(trials, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.set(title=short(problem.name), xlabel="Trials", ylabel="Regret (points)", ylim=(0, None))
