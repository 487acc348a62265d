"""Accuracy against size, against cost, and along a sweep. A doubtful point is hollow."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.figure import Figure

from robustbench_nas.reporting.plots.canvas import Look, Looks, add_legend, new_figure, short, use_log_x
from robustbench_nas.reporting.results.leaderboard import LeaderboardRow
from robustbench_nas.reporting.results.tables import MeasuredRow


class TradeOff(NamedTuple):
    name: str
    entry: LeaderboardRow
    parameters: float
    minutes: float
    """The time of search and training, which is 0 for a model that came with its weights."""


class _Point(NamedTuple):
    x: float
    mean: float
    sd: float
    doubtful: bool


def trade_offs(rows: Sequence[TradeOff], looks: Looks) -> Figure:
    """Plots worst-case accuracy, with its interval, against size and cost."""
    figure = new_figure(9, 3.6)
    by_size, by_cost = figure.subplots(1, 2, sharey=True)
    by_size.set(xlabel="Parameters", ylabel="Worst-case accuracy (%)", xscale="log")
    by_cost.set(xlabel="Minutes of search and training")
    for name, entry, parameters, minutes in rows:
        look = looks.of(name)
        assert entry.worst_case.mean is not None and entry.interval is not None
        mean, (low, high) = 100 * entry.worst_case.mean, (100 * end for end in entry.interval)
        fill = "white" if entry.warnings or entry.worst_case.missing else None
        for axes, x in ((by_size, parameters), (by_cost, minutes)):
            axes.plot([x or None], [mean], look.marker, color=look.colour, markerfacecolor=fill)
            if x:
                axes.vlines(x, low, high, color=look.colour, alpha=0.4)
    sizes = [row.parameters for row in rows if row.parameters] or [1]
    by_size.set_xlim(min(sizes) / 3, 3 * max(sizes))
    use_log_x(by_size)
    by_cost.set_xlim(0, 1.08 * max(row.minutes for row in rows) or 1)
    add_legend(figure, by_size.lines, [row.name for row in rows])
    return figure


def intervals(rows: Sequence[tuple[str, LeaderboardRow]], looks: Looks) -> Figure:
    figure = new_figure(7.5, 1.1 + 0.3 * len(rows))
    axes = figure.subplots()
    axes.set(xlabel="Worst-case accuracy (%)", ylim=(len(rows) - 0.5, -0.5))
    axes.set_yticks(range(len(rows)), [short(name) for name, _ in rows])
    for place, (name, entry) in enumerate(rows):
        look = looks.of(name)
        assert entry.worst_case.mean is not None and entry.interval is not None
        axes.hlines(place, 100 * entry.interval[0], 100 * entry.interval[1], color=look.colour)
        fill = "white" if entry.warnings or entry.worst_case.missing else None
        axes.plot(100 * entry.worst_case.mean, place, look.marker, color=look.colour, markerfacecolor=fill)
    return figure


def brackets(rows: Sequence[tuple[str, LeaderboardRow]]) -> Figure:
    """Plots a bar for each row, on which its true robust accuracy lies."""
    figure = new_figure(7.5, 1.2 + 0.35 * len(rows))
    axes = figure.subplots()
    axes.set(xlabel="Accuracy (%)", xlim=(-1, 101), ylim=(len(rows) - 0.5, -0.5))
    axes.set_yticks(range(len(rows)), [short(name) for name, _ in rows])
    for place, (_, entry) in enumerate(rows):
        proved, attacked, clean = (
            100 * ((one and one.mean) or 0) for one in (entry.certified, entry.worst_case, entry.clean)
        )
        axes.hlines(place, proved, attacked, color="C0", alpha=0.3, linewidth=6)
        ends = (proved, ">", "C2"), (attacked, "<", "C3"), (clean, "|", "black")
        handles = [axes.plot(x, place, marker, color=colour)[0] for x, marker, colour in ends]
    add_legend(figure, handles, ["Proved", "Left by attacks", "Clean"])
    return figure


def sweep_curves(rows: Sequence[MeasuredRow], sweep: str, title: str, looks: Looks) -> Figure:
    """Plots accuracy along a sweep. Error bars are the standard deviation between seeds."""
    curves, handles = _curves(rows), []
    figure = new_figure(6.5, 3.6)
    axes = figure.subplots()
    axes.set(xlabel=short(sweep), ylabel="Accuracy (%)", title=short(title))
    columns = list(dict.fromkeys(name.partition(": ")[0] for name in curves))
    for name, points in curves.items():
        # Among several rows, the colour is the row's, and the marker the attack's.
        column, _, row = name.partition(": ")
        own = Look.numbered(columns.index(column))
        colour, dashes = (looks.of(row).colour, looks.of(row).dashes) if row else (own.colour, "-")
        x, y, spread, _ = zip(*sorted(points), strict=True)
        handles.append(axes.errorbar(x, y, spread, marker=own.marker, color=colour, linestyle=dashes)[0])
        for point in filter(lambda point: point.doubtful, points):
            axes.plot(point.x, point.mean, own.marker, color=colour, markerfacecolor="white", zorder=3)
    add_legend(figure, handles, list(curves))
    return figure


def _curves(rows: Sequence[MeasuredRow]) -> dict[str, list[_Point]]:
    """Makes a curve for each network, defense and attack. Rows with the same names get one each."""
    several = len({(row.network, row.defense) for row in rows}) > 1
    curves: dict[str, list[_Point]] = {}
    namesakes: Counter[tuple[str, float]] = Counter()
    for row in rows:
        assert row.sweep is not None
        for column, result in (("Clean", row.clean), *row.attacks.items()):
            name, x = f"{column}: {row.network} + {row.defense}" if several else column, row.sweep.value
            namesakes[name, x] += 1
            name += f" (row {namesakes[name, x]})" if namesakes[name, x] > 1 else ""
            if result.mean is not None:
                doubtful = bool(row.warnings or result.warnings or result.missing)
                curves.setdefault(name, []).append(
                    _Point(x, 100 * result.mean, 100 * (result.sd or 0), doubtful)
                )
    return curves
