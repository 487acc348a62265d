"""Drawing images beside their adversarial versions, for reports and for `--save-images`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def draw_examples(
    figure: "Figure", clean: np.ndarray, attacked: np.ndarray, titles: Sequence[tuple[str, str]]
) -> None:
    """Gives each image a column. Its two titles stand above the clean and the attacked version."""
    grid = figure.subplots(3, len(clean), squeeze=False)
    for column, before, after, words in zip(grid.T, clean, attacked, titles, strict=True):
        change = after.astype(float) - before
        views = before, after, 0.5 + change / (2 * max(np.abs(change).max(), 1e-12))
        for axes, view, title in zip(column, views, (*words, ""), strict=True):
            pixels = view.astype(float).clip(0, 1)
            shown = pixels.transpose(1, 2, 0) if len(pixels) == 3 else pixels.mean(0)
            axes.imshow(shown, "gray", vmin=0, vmax=1, interpolation="none")
            axes.set(xticks=[], yticks=[], title=title)
    for axes, name in zip(grid[:, 0], ("Clean", "Attacked", "Change, scaled"), strict=True):
        axes.set_ylabel(name)
