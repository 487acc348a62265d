"""How training and search went."""

import math
from collections import Counter
from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from robustbench_nas.core.results import Epoch, ModelResult, SearchResult
from robustbench_nas.reporting.plots.canvas import Looks, add_legend, new_figure, short

_ACROSS = 3


def training_curves(models: Sequence[tuple[str, ModelResult]], looks: Looks) -> Figure:
    """Draws a panel for each number that any model has. A dot marks the epoch whose weights were kept."""
    numbers = [list(map(_numbers, model.epochs)) for _, model in models]
    titles = list(dict.fromkeys(title for epochs in numbers for epoch in epochs for title in epoch))[
        : 3 * _ACROSS
    ]
    down = math.ceil(len(titles) / _ACROSS)
    figure = new_figure(2.5 + 2.8 * min(len(titles), _ACROSS), max(3 * down, 0.6 + 0.3 * len(models)))
    for place, title in enumerate(titles, start=1):
        axes = figure.add_subplot(down, min(len(titles), _ACROSS), place, title=short(title), xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        for (name, model), epochs in zip(models, numbers, strict=True):
            values, kept = (
                [epoch.get(title, math.nan) for epoch in epochs],
                [model.kept_epoch - 1] if model.kept_epoch else [],
            )
            axes.plot(
                range(1, len(values) + 1),
                values,
                marker="o",
                markersize=4,
                markevery=kept,
                color=looks.of(name).colour,
                linestyle=looks.of(name).dashes,
            )
    add_legend(figure, figure.axes[0].lines, [name for name, _ in models])
    return figure


def _numbers(epoch: Epoch) -> dict[str, float]:
    fractions = {"Held out, clean (%)": epoch.clean, "Held out, robust (%)": epoch.robust}
    percentages = {title: 100 * fraction for title, fraction in fractions.items() if fraction is not None}
    return percentages | {"Training loss": epoch.loss} | epoch.logged


def rewards(search: SearchResult) -> Figure:
    """Plots a search's rewards. With shared weights, a second panel shows how the search narrowed."""
    figure = new_figure(9 if search.ops else 5, 3)
    earned, *others = figure.subplots(1, 2 if search.ops else 1, squeeze=False)[0]
    trials = range(1, len(search.trials) + 1)
    earned.plot(trials, [100 * trial.reward for trial in search.trials], "k.", markersize=4)
    earned.set(xlabel="Trial", ylabel="Reward (%)")
    if search.ops:
        bands = others[0].stackplot(trials, options_in_play(search), step="mid")
        others[0].set(xlabel="Trial", ylabel="Options that are tried again")
        add_legend(figure, bands[::-1], search.ops[::-1])
    return figure


def options_in_play(search: SearchResult) -> list[list[int]]:
    """Counts, for each op and trial, the options with that op that are tried in that trial or a later one."""
    seen: set[tuple[int, int]] = set()
    backwards = []
    for trial in reversed(search.trials):
        seen.update(enumerate(trial.choice))
        backwards.append(Counter(option % len(search.ops) for _, option in seen))
    return [[counts[op] for counts in reversed(backwards)] for op in range(len(search.ops))]
