"""A few images that an attack broke, with the true class and the model's answer."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from robustbench_nas.reporting.plots.canvas import new_figure, short

_FEWEST_ACROSS = 4


def examples(clean: np.ndarray, attacked: np.ndarray, true: Sequence[str], answers: Sequence[str]) -> Figure:
    figure = new_figure(0.5 + 1.15 * max(len(clean), _FEWEST_ACROSS), 4.1)
    grid = figure.subplots(3, len(clean), squeeze=False)
    for column, before, after, label, answer in zip(grid.T, clean, attacked, true, answers, strict=True):
        change = after.astype(float) - before
        views = before, after, 0.5 + change / (2 * max(np.abs(change).max(), 1e-12))
        for axes, view, title in zip(column, views, (label, f"→ {answer}", ""), strict=True):
            pixels = view.astype(float).clip(0, 1)
            shown = pixels.transpose(1, 2, 0) if len(pixels) == 3 else pixels.mean(0)
            axes.imshow(shown, "gray", vmin=0, vmax=1, interpolation="none")
            axes.set(xticks=[], yticks=[], title=short(title[:18]))
    for axes, name in zip(grid[:, 0], ("Clean", "Attacked", "Change, scaled"), strict=True):
        axes.set_ylabel(name)
    return figure
