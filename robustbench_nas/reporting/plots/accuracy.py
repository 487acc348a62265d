"""Accuracy against size, against cost, and along a sweep."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator

from robustbench_nas.reporting.leaderboard import Entry
from robustbench_nas.reporting.plots.canvas import MARKERS, add_legend, new_figure, short
from robustbench_nas.reporting.tables import MeasuredRow


def trade_offs(entries: Sequence[Entry], parameters: Sequence[float], seconds: Sequence[float]) -> Figure:
    """Worst-case accuracy with its interval. A model that came with its weights has no cost, given as 0."""
    figure = new_figure(9, 3.4)
    by_size, by_cost = figure.subplots(1, 2, sharey=True)
    by_size.set(xlabel="Parameters", ylabel="Worst-case accuracy (%)", xscale="log")
    by_cost.set(xlabel="Minutes of search and training")
    for index, entry in enumerate(entries):
        assert entry.worst_case.mean is not None and entry.interval is not None
        mean, (low, high) = 100 * entry.worst_case.mean, (100 * end for end in entry.interval)
        for axes, x in ((by_size, parameters[index]), (by_cost, seconds[index] / 60)):
            axes.plot([x or None], [mean], MARKERS[index % len(MARKERS)], color=f"C{index}")
            if x:
                axes.vlines(x, low, high, color=f"C{index}", alpha=0.4)
    by_size.tick_params(which="minor", labelbottom=False)
    by_size.set_xlim(min(filter(None, parameters), default=1) / 3, 3 * max(*parameters, 1))
    by_size.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    by_size.xaxis.set_major_formatter(EngFormatter(sep=""))
    by_cost.set_xlim(0, 1.08 * max(seconds) / 60 or 1)
    add_legend(figure, by_size.lines, [entry.name for entry in entries])
    return figure


def sweep_curves(rows: Sequence[MeasuredRow], sweep: str, title: str) -> Figure:
    """A line for each network, defense and attack; bars are the standard deviation between seeds."""
    several = len({(row.network, row.defense) for row in rows}) > 1
    curves: dict[str, list[tuple[float, float, float]]] = {}
    for row in rows:
        for column, result in (("Clean", row.clean), *row.attacks.items()):
            if row.sweep and result.mean is not None:
                name = f"{column}: {row.network} + {row.defense}" if several else column
                curves.setdefault(name, []).append(
                    (row.sweep.value, 100 * result.mean, 100 * (result.sd or 0))
                )
    figure = new_figure(6.5, 3.4)
    axes = figure.subplots()
    axes.set(xlabel=short(sweep), ylabel="Accuracy (%)", title=short(title))
    handles = []
    for index, points in enumerate(curves.values()):
        x, y, spread = zip(*sorted(points), strict=True)
        handles.append(axes.errorbar(x, y, spread, marker=MARKERS[index % len(MARKERS)], markersize=4)[0])
    add_legend(figure, handles, list(curves))
    return figure
