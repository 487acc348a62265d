"""How training and search went."""

from collections import Counter
from collections.abc import Sequence

from matplotlib.axes import Axes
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
    figure = new_figure(5, 3)
    _draw_rewards(figure.subplots(), search)
    return figure


def _draw_rewards(axes: Axes, search: SearchResult) -> None:
    percents = [100 * trial.reward for trial in search.trials]
    axes.plot(range(1, len(percents) + 1), percents, "k.", markersize=4)
    axes.set(xlabel="Trial", ylabel="Reward (%)")


def pruning(search: SearchResult) -> Figure:
    figure = new_figure(9, 3)
    earned, in_play = figure.subplots(1, 2)
    trials = range(1, len(search.trials) + 1)
    _draw_rewards(earned, search)
    bands = in_play.stackplot(trials, options_in_play(search), step="mid")
    in_play.set(xlabel="Trial", ylabel="Options that are tried again")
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
