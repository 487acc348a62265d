"""Showing a run: live bars on a terminal, and plain lines anywhere else."""

import copy
import time
from collections.abc import Collection, Sequence
from datetime import timedelta
from itertools import islice

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from robustbench_nas.core.manifest import PlannedStage
from robustbench_nas.core.text import printable
from robustbench_nas.runner.forecast import Forecast

MAX_BARS = 12
QUIET_SECONDS = 60
"""Off a terminal, running stages are listed after this long without a line."""


class Display:
    def __init__(self, console: Console, stages: Sequence[PlannedStage], forecast: Forecast) -> None:
        # A console follows sys.stderr, which an inline stage points at its log.
        self._console = copy.copy(console)
        self._console.file = console.file
        self._labels = {stage.key: printable(stage.label).replace("\n", " ") for stage in stages}
        self._forecast = forecast
        self._settled = 0
        self._began = self._last_line = time.monotonic()
        self._state: tuple[Sequence[tuple[str, float, str]], float | None] = ([], None)
        self._live: Live | None = None

    def __enter__(self) -> "Display":
        if self._console.is_terminal and not self._console.is_dumb_terminal:
            self._live = Live(
                console=self._console,
                get_renderable=self._bars,
                refresh_per_second=2,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._live:
            self._live.stop()

    def done(self, key: str, how: str) -> None:
        self._settled += 1
        if not self._live:
            self._line(f"{self._labels[key]}: {how}{self._time_left(self._forecast.seconds_left())}")

    def failed(self, key: str, why: str, skipped: int) -> None:
        self._settled += 1 + skipped
        dependants = f"\nStages skipped because they need it: {skipped}" if skipped else ""
        self._line(f"{self._labels[key]}: failed. {why}{dependants}", "red")

    def warn(self, message: str, key: str | None = None) -> None:
        self._line(f"{self._labels[key]}: {message}" if key else message, "yellow")

    def update(self, running: Sequence[str], elsewhere: Collection[str], starting: int) -> None:
        shares = {key: self._forecast.share(key) for key in running[:MAX_BARS]}
        rows = [(self._labels[key], share, f"{share:.0%}") for key, share in shares.items()]
        rows += [(self._labels[key], 0.0, "in another command") for key in islice(elsewhere, MAX_BARS)]
        rows = rows[:MAX_BARS]
        if more := len(running) + len(elsewhere) - len(rows):
            rows.append((f"{more} more", 0.0, "running"))
        if starting:
            rows.append((f"{starting} worker{'s' * (starting > 1)}", 0.0, "yet to start"))
        # The bars are drawn by another thread, which gets one value to read.
        self._state = (rows, self._forecast.seconds_left())
        if not self._live and rows and time.monotonic() - self._last_line > QUIET_SECONDS:
            states = "; ".join(f"{label}: {state}" for label, _, state in rows)
            self._line(states + self._time_left(self._state[1]))

    def _line(self, text: str, style: str = "") -> None:
        self._last_line = time.monotonic()
        count = "" if self._live else f"[{self._settled}/{len(self._labels)}] "
        self._console.print(Text(count + printable(text), style), soft_wrap=True)

    def _time_left(self, seconds: float | None) -> str:
        over = self._settled == len(self._labels)
        return "" if seconds is None or over else f", about {clock_time(seconds)} left"

    def _bars(self) -> Table:
        rows, seconds_left = self._state
        table = Table.grid(
            Column(ratio=1, no_wrap=True), Column(width=14), Column(width=18, no_wrap=True), padding=(0, 1)
        )
        table.width = min(self._console.width, 110)
        total = len(self._labels)
        table.add_row(
            Text(
                f"{self._settled} of {total} stages in {clock_time(time.monotonic() - self._began)}", "bold"
            ),
            ProgressBar(total, self._settled),
            Text(self._time_left(seconds_left).removeprefix(", "), "bold"),
        )
        for label, share, state in rows:
            table.add_row(Text(f"  {label}"), ProgressBar(1.0, share), Text(state))
        return table


def clock_time(seconds: float) -> str:
    """Like 0:04:05, or like 3.2 days."""
    days = timedelta(seconds=round(seconds)) / timedelta(days=1)
    return f"{days:.1f} days" if days >= 1 else str(timedelta(seconds=round(seconds)))
