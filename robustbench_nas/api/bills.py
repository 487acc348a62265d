"""What `--dry-run` prints."""

import math
from collections.abc import Callable, Iterator, Mapping

from rich.console import Console

from robustbench_nas.api.runs import Run
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.text import counted, printable
from robustbench_nas.execution.display import clock_time
from robustbench_nas.planning.cost.bill import Line, bill_of
from robustbench_nas.planning.cost.rates import find_gpu
from robustbench_nas.reporting.formats.console import print_table
from robustbench_nas.reporting.tables.legend import BLANK
from robustbench_nas.reporting.tables.text_table import Cell, Header, Section, TextTable

_PREFIXES = ("", "k", "M", "G", "T", "P", "E", "Z")
_HEADERS = [
    Header("Table", numeric=False),
    *(Header(title, block="bill") for title in ("Stages", "Arithmetic", "Peak memory", "Time")),
]


def print_bill(
    run: Run,
    others: Mapping[str, Callable[[], Run]],
    console: Console,
    *,
    gpu_name: str | None,
    every_stage: bool,
) -> None:
    """Prints the cost of `run` and of `others`, its other profiles. With `gpu_name` nothing is timed."""
    gpu, sections, notes = find_gpu(gpu_name) if gpu_name else None, dict[str | None, Section](), list[str]()
    if every_stage:
        _list_stages(run, console, is_timed=gpu is None)
    if gpu:
        run.describe(console, in_full=every_stage)
    else:
        run.estimate(console, in_full=every_stage)
    for profile, plan in [(run.grid.profile, lambda: run), *others.items()]:
        try:
            own = plan()
            lines = bill_of(own.plan, own.pending, gpu or own.timing.seconds, own.yardstick)
        except InputError as error:
            if profile == run.grid.profile:
                raise
            notes.append(f"The profile {profile} cannot be planned here: {error}")
            continue
        sections[profile] = Section(
            f"Profile {profile}" if profile else run.grid.name, list(map(_cells, lines))
        )
        if lines[-1].unknown:
            notes.append(f"{sections[profile].heading}: the sums lack {counted(lines[-1].unknown, 'stage')}.")
    ordered = [sections[profile] for profile in (*run.grid.profiles, None) if profile in sections]
    alerts = [
        f"Unmeasured: the times for {gpu_name} come from counted operations, and were never checked on a GPU."
    ]
    notes += _method(gpu_name, every_stage)
    print_table(
        TextTable("What is left to run", _HEADERS, ordered, None, alerts if gpu else [], notes), console
    )


def _method(gpu_name: str | None, every_stage: bool) -> Iterator[str]:
    yield f"Times are for one {gpu_name or 'worker'}."
    yield "Memory is that of the largest training step, in each of its processes."
    if not every_stage:
        yield "--every-stage lists the stages, and the settings that were chosen for them."


def _list_stages(run: Run, console: Console, *, is_timed: bool) -> None:
    seconds = run.timing.seconds if is_timed else dict.fromkeys(run.pending, math.nan)
    for stage in run.plan.stages:
        cost = seconds.get(stage.key)
        shown = (
            "done"
            if cost is None
            else clock_time(cost)
            if not math.isnan(cost)
            else "unknown"
            if is_timed
            else "to run"
        )
        print(f"{shown:>12}  {printable(stage.label)}", file=console.file)


def _cells(line: Line) -> list[Cell]:
    stages = f"{line.pending:,}" + (f" of {line.stages:,}" if line.pending < line.stages else "")
    power = min(int(math.log10(max(line.operations, 1))) // 3, len(_PREFIXES) - 1)
    memory = BLANK
    if line.memory:
        parts = f" (1/{line.memory.parts} batch)" if line.memory.parts > 1 else ""
        size = line.memory.size
        memory = Cell((f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{math.ceil(size / 1e6)} MB") + parts)
    return [
        Cell(line.table or "In all"),
        Cell(stages),
        Cell(f"{float(f'{line.operations / 1000**power:.2g}'):g} {_PREFIXES[power]}FLOP"),
        memory,
        Cell(" to ".join(clock_time(math.ceil(seconds)) for seconds in line.seconds)),
    ]
