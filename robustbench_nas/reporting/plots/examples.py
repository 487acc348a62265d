"""A few images that an attack broke, with the true class and the model's answer."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from robustbench_nas.core.pictures import draw_examples
from robustbench_nas.reporting.plots.canvas import new_figure, short

_FEWEST_ACROSS = 4


def examples(clean: np.ndarray, attacked: np.ndarray, true: Sequence[str], answers: Sequence[str]) -> Figure:
    figure = new_figure(0.5 + 1.15 * max(len(clean), _FEWEST_ACROSS), 4.1)
    titles = [(short(one[:18]), short(f"→ {other}"[:18])) for one, other in zip(true, answers, strict=True)]
    draw_examples(figure, clean, attacked, titles)
    return figure
