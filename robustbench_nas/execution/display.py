"""Showing a run: live bars on a terminal or in a notebook, and plain lines anywhere else."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

from rich.console import Console
from rich.live import Live
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from robustbench_nas.core.manifest import PlannedStage
from robustbench_nas.core.text import printable
from robustbench_nas.execution.forecast import Forecast

MAX_BARS = 12
QUIET_SECONDS = 60
"""Off a terminal, running stages are listed after this long without a line."""
MAX_LINES = 12
"""Off a terminal, a run of more stages than this mentions a finished one only after a quiet spell."""
REDRAW_SECONDS = 0.5


class _State(NamedTuple):
    """What is on show. It is replaced as a whole, because another thread draws it."""

    bars: list[tuple[str, float]]
    notes: list[str]
    time_left: str


class _NotebookLive:
    """One output of a notebook's cell, redrawn in place. rich's own Live needs ipywidgets there."""

    def __init__(self, draw: Callable[[], Table]) -> None:
        from IPython.display import display  # Only notebooks have it.

        self._draw, self._drawn = draw, time.monotonic()
        self._output = display(draw(), display_id=True)

    def refresh(self) -> None:
        if time.monotonic() - self._drawn > REDRAW_SECONDS:
            self._drawn = time.monotonic()
            self._output.update(self._draw())

    def stop(self) -> None:
        self._output.update(self._draw())


class Display:
    def __init__(self, console: Console, stages: Sequence[PlannedStage], forecast: Forecast) -> None:
        # A console follows sys.stderr, which an inline stage points at its log.
        self._console = copy.copy(console)
        self._console.file = console.file
        self._labels = {stage.key: printable(stage.label).replace("\n", " ") for stage in stages}
        self._forecast = forecast
        self._settled = 0
        self._began = self._last_line = time.monotonic()
        self._state = _State([], [], "")
        self._live: Live | _NotebookLive | None = None

    def __enter__(self) -> "Display":
        if self._console.is_jupyter:
            self._live = _NotebookLive(self._bars)
        elif self._console.is_terminal and not self._console.is_dumb_terminal:
            self._live = Live(
                console=self._console,
                get_renderable=self._bars,
                refresh_per_second=1 / REDRAW_SECONDS,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()
        return self

    def __exit__(self, *error: object) -> None:
        if isinstance(self._live, _NotebookLive):
            self._state = _State([], [], "")  # Its last picture stays, and nothing is running any more.
        if self._live:
            self._live.stop()

    def add(self, stage: PlannedStage, needed_by: str) -> None:
        # A stage that is asked for again, since its record was lost, counts once.
        self._settled -= stage.key in self._labels
        self._labels[stage.key] = f"{stage.label} of {self._labels[needed_by]}"

    def done(self, key: str, how: str) -> None:
        self._settled += 1
        total = len(self._labels)
        if not self._live and (total <= MAX_LINES or self._settled == total or self._has_been_quiet()):
            self._line(f"{self._labels[key]}: {how}{self._time_left()}")

    def failed(self, key: str, why: str, skipped: int) -> None:
        self._settled += 1 + skipped
        dependants = f"\nStages skipped because they need it: {skipped}" if skipped else ""
        self._line(f"{self._labels[key]}: failed. {why}{dependants}", "red")

    def warn(self, message: str, key: str | None = None) -> None:
        self._line(f"{self._labels[key]}: {message}" if key else message, "yellow")

    def update(self, running: Sequence[str], elsewhere: int, starting: int) -> None:
        bars = [(self._labels[key], self._forecast.fraction(key)) for key in running[:MAX_BARS]]
        counts = {
            "more running": len(running) - len(bars),
            "running in another command": elsewhere,
            "workers yet to start" if starting > 1 else "worker yet to start": starting,
        }
        notes = [f"{count} {what}" for what, count in counts.items() if count]
        self._state = _State(bars, notes, self._time_left())
        if isinstance(self._live, _NotebookLive):
            self._live.refresh()
        elif not self._live and (bars or notes) and self._has_been_quiet():
            fractions = [f"{label}: {fraction:.0%}" for label, fraction in bars]
            self._line("; ".join(fractions + notes) + self._state.time_left)

    def _has_been_quiet(self) -> bool:
        return time.monotonic() - self._last_line > QUIET_SECONDS

    def _line(self, text: str, style: str = "") -> None:
        self._last_line = time.monotonic()
        count = "" if self._live else f"[{self._settled}/{len(self._labels)}] "
        self._console.print(Text(count + printable(text), style), soft_wrap=True)

    def _time_left(self) -> str:
        seconds, over = self._forecast.seconds_left(), self._settled == len(self._labels)
        return "" if seconds is None or over else f", about {clock_time(seconds)} left"

    def _bars(self) -> Table:
        bars, notes, time_left = self._state
        table = Table.grid(Column(ratio=1, no_wrap=True), Column(width=10), Column(width=4), padding=(0, 1))
        table.width = min(self._console.width, 120)
        total, elapsed = len(self._labels), clock_time(time.monotonic() - self._began)
        heading = Text(f"{self._settled} of {total} stages in {elapsed}{time_left}", "bold")
        table.add_row(heading, ProgressBar(total, self._settled))
        for label, fraction in bars:
            table.add_row(Text(f"  {label}"), ProgressBar(1.0, fraction), Text(f"{fraction:4.0%}"))
        for note in notes:
            table.add_row(Text(f"  {note}", "dim"))
        return table


def clock_time(seconds: float) -> str:
    """Like 0:04:05, or like 3.2 days."""
    days = round(seconds) / (24 * 3600)
    return f"{days:,.1f} days" if days >= 1 else str(timedelta(seconds=round(seconds)))


@contextmanager
def progress_bars(console: Console) -> Iterator[Callable[[str, float], None]]:
    """A bar for each attack on a terminal. Elsewhere its start, and its time left each minute."""
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeRemainingColumn())
    bars = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    tasks: dict[str, TaskID] = {}
    # An attack's first progress comes after some of its work, so its time counts from the end of the last.
    began = last_call = last_line = time.monotonic()

    def update(attack: str, fraction: float) -> None:
        nonlocal began, last_call, last_line
        now = time.monotonic()
        if attack not in tasks:
            tasks[attack], began = bars.add_task(printable(attack), total=1), last_call
            if bars.disable:
                console.print(f"Running {printable(attack)}", soft_wrap=True)
        if bars.disable and 0 < fraction < 1 and now - last_line > QUIET_SECONDS:
            last_line, left = now, clock_time((now - began) * (1 - fraction) / fraction)
            console.print(f"Running {printable(attack)}: {fraction:.0%}, about {left} left", soft_wrap=True)
        last_call = now
        bars.update(tasks[attack], completed=fraction)

    with bars:
        yield update
