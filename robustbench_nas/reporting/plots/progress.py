"""How training and search went."""

from collections import Counter
from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from robustbench_nas.core.results import ModelResult, SearchResult
from robustbench_nas.reporting.plots.canvas import add_legend, new_figure


def training_curves(models: Sequence[tuple[str, ModelResult]]) -> Figure:
    """A dot marks the epoch whose weights were kept."""
    figure = new_figure(9, 3.2)
    panels = figure.subplots(1, 2, sharey=True)
    panels[0].set_ylabel("Held-out accuracy (%)")
    for axes, measure, title in zip(panels, ("clean", "robust"), ("Clean", "Under PGD"), strict=True):
        axes.set(title=title, xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        for _, model in models:
            values = [100 * getattr(epoch, measure) for epoch in model.epochs]
            kept = [model.kept_epoch - 1] if model.kept_epoch else []
            axes.plot(range(1, len(values) + 1), values, marker="o", markersize=4, markevery=kept)
    add_legend(figure, panels[0].lines, [name for name, _ in models])
    return figure


def rewards(search: SearchResult) -> Figure:
    """With shared weights, a second panel shows how the search narrowed."""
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
    """For each op and trial: how many options with that op are tried in that trial or a later one."""
    seen: set[tuple[int, int]] = set()
    backwards = []
    for trial in reversed(search.trials):
        seen.update(enumerate(trial.choice))
        backwards.append(Counter(option % len(search.ops) for _, option in seen))
    return [[counts[op] for counts in reversed(backwards)] for op in range(len(search.ops))]
