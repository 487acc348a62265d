"""rbnas status: what is done, running, failed and waiting in a run folder."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

import typer

from robustbench_nas.cli.options import Json, stdout
from robustbench_nas.cli.reports import GridName, RunDir, open_run
from robustbench_nas.core.text import printable

if TYPE_CHECKING:
    from robustbench_nas.store.status import RunStatus

MAX_LISTED = 20


def status(folder: RunDir, json: Json = False, grid: GridName = None) -> None:
    """Show which stages of a run are done, running, failed and waiting, with their logs."""
    from robustbench_nas.store.status import read_status

    run = read_status(open_run(folder, grid))
    if json:
        typer.echo(run.model_dump_json(indent=2))
        return
    console = stdout()
    for text, style in _lines(run):
        console.print(printable(text), style=style, soft_wrap=True)


def _lines(run: "RunStatus") -> Iterator[tuple[str, str]]:
    counts = ", ".join(f"{count} {state}" for state, count in run.counts.items())
    yield (f"{run.grid} ({run.profile}): {counts}" if run.profile else f"{run.grid}: {counts}"), "bold"
    yield from _listing(run, "running", "cyan")
    yield from _listing(run, "failed", "red")
    spoilt = [stage for stage in run.stages if stage.why_again]
    for stage in spoilt[:MAX_LISTED]:
        yield f"\nTo run again, because {stage.why_again}: {stage.label}", "yellow"
    if len(spoilt) > MAX_LISTED:
        yield f"\n{len(spoilt) - MAX_LISTED} more to run again; --json lists them all.", "yellow"
    if (run.counts["waiting"] or run.counts["failed"]) and not run.counts["running"]:
        yield "\nNo stage is running. If its command has ended, run it again to go on.", ""


def _listing(run: "RunStatus", state: str, style: str) -> Iterator[tuple[str, str]]:
    blocked = Counter(stage.blocked_by for stage in run.stages)
    stages = [stage for stage in run.stages if stage.state == state]
    for stage in stages[:MAX_LISTED]:
        cause = f" ({stage.failure.cause})" if stage.failure else ""
        yield f"\n{state.capitalize()}{cause}: {stage.label}", style
        details = (
            stage.holder,
            stage.failure and stage.failure.message,
            blocked[stage.key] and f"Stages waiting for it: {blocked[stage.key]}",
            stage.log and f"Log: {stage.log}",
        )
        yield from ((f"  {line}", "") for detail in details if detail for line in detail.splitlines())
    if len(stages) > MAX_LISTED:
        yield f"\n{len(stages) - MAX_LISTED} more {state}; --json lists them all.", style
