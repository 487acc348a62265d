"""What `rbnas evaluate` shows while it runs, and at its end."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import typer

from robustbench_nas.cli.options import stderr, stdout
from robustbench_nas.core.text import printable

if TYPE_CHECKING:
    from robustbench_nas.core.threat import ThreatModel
    from robustbench_nas.evaluation.result import Evaluation


@contextmanager
def progress_bars() -> Iterator[Callable[[str, float], None]]:
    """A bar for each attack on a terminal; elsewhere a line as each one starts."""
    from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

    console = stderr()
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeRemainingColumn())
    bars = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    tasks: dict[str, TaskID] = {}

    def update(attack: str, share: float) -> None:
        if attack not in tasks:
            tasks[attack] = bars.add_task(printable(attack), total=1)
            if bars.disable:
                console.print(f"Running {printable(attack)}", soft_wrap=True)
        bars.update(tasks[attack], completed=share)

    with bars:
        yield update


def summary_of(
    result: Evaluation, model: str, dataset: str, threat: ThreatModel, seed: int
) -> dict[str, Any]:
    robust = result.robust.tolist()
    return {
        "format": 1,
        "model": model,
        "dataset": dataset,
        "norm": threat.norm,
        "eps": threat.eps,
        "seed": seed,
        "images": len(robust),
        "clean_accuracy": result.clean_accuracy,
        "attack_accuracy": result.attack_accuracy,
        "robust_accuracy": result.robust_accuracy,
        "robust_interval": result.interval,
        "success_rate": result.success_rate,
        "per_class": result.per_class,
        "warnings": [caveat.model_dump() for caveat in result.warnings],
        "robust": robust,
        "broken_by": result.broken_by,
    }


def print_summary(summary: dict[str, Any], threat: ThreatModel) -> None:
    low, high = summary["robust_interval"]
    rows = [
        ("clean", summary["clean_accuracy"]),
        *summary["attack_accuracy"].items(),
        ("robust", summary["robust_accuracy"]),
    ]
    width = max(len(printable(name)) for name, _ in rows)
    lines = [f"  {printable(name):{width}}  {accuracy:7.2%}" for name, accuracy in rows]
    lines[-1] += f"  (worst case per image; 95% interval {low:.1%} to {high:.1%})"
    for name, rate in summary["success_rate"].items():
        lines.append(f"  {printable(name)} took {rate:.2%} of the correct images to their targets")
    typer.echo(
        printable(f"{summary['model']} on {summary['images']} images of {summary['dataset']}, {threat}")
    )
    typer.echo("\n".join(lines))
    for warning in summary["warnings"]:
        stdout().print(printable(f"\nWarning ({warning['code']}): {warning['message']}"), style="bold yellow")
