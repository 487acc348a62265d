"""Regret curves, one panel a problem."""

import io
import math
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from robustbench_nas.core.text import printable
from robustbench_nas.strategies.comparison.results import CONTROL, Comparison, ProblemResult

# Names are users' text, not formulas; a fixed salt makes equal results give equal files.
_STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "rbnas"}


def curves_svg(comparison: Comparison) -> bytes:
    across = min(len(comparison.problems), 2)
    down = math.ceil(len(comparison.problems) / across)
    with rc_context(_STYLE):
        figure = Figure(figsize=(4 * across + 2, 3 * down), layout="constrained")
        for number, problem in enumerate(comparison.problems, start=1):
            _draw(figure.add_subplot(down, across, number), problem)
        names = [printable(name) for name in comparison.overall]
        figure.legend(figure.axes[0].lines, names, loc="outside right upper", frameon=False)
        output = io.BytesIO()
        figure.savefig(output, format="svg", metadata={"Date": None})
    return output.getvalue()


def _draw(axes: Axes, problem: ProblemResult) -> None:
    for name, curve in problem.curves.items():
        trials, points = list(curve), curve.values()
        (line,) = axes.plot(
            trials, [100 * point.mean for point in points], "k.--" if name == CONTROL else ".-"
        )
        low, high = [100 * point.low for point in points], [100 * point.high for point in points]
        axes.fill_between(trials, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.set(title=printable(problem.name), xlabel="Trials", ylabel="Regret (points)", ylim=(0, None))
