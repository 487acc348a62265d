"""rbnas merge and rbnas clean: looking after run folders."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from robustbench_nas.cli.options import stdout, tell
from robustbench_nas.cli.reports import RunDir


def merge(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders. They are only read.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder, or a run folder to add to.")],
) -> None:
    """Join run folders, such as those of one grid's seeds or tables from several machines."""
    from robustbench_nas.core.text import counted
    from robustbench_nas.reporting.report import load_report, write_report
    from robustbench_nas.reporting.terminal import print_summary
    from robustbench_nas.store.merging import merge_runs
    from robustbench_nas.store.run_folder import RunFolder

    merged = merge_runs(folders, out)
    for plan in (plan for plan in merged.plans if plan.tables):
        run = RunFolder(out, plan.grid)
        report = load_report(run)
        write_report(report, run)
        print_summary(report, stdout(), run)
    lines = [f"Copied {counted(merged.copied, 'stage')}; {out} had {merged.present:,} already."]
    if merged.left_out:
        lines.append(
            f"Left out {counted(len(merged.left_out), 'finished stage')}, whose model or genotype is "
            f"damaged, missing or not the one kept. Run the grid with --out {out} to compute what it lacks."
        )
    if merged.busy:
        lines.append(f"Left {counted(len(merged.busy), 'stage')} to the command that is running in {out}.")
    tell("\n".join(lines))


def clean(
    folder: RunDir, yes: Annotated[bool, typer.Option("--yes", help="Remove them without asking.")] = False
) -> None:
    """List the stages that no plan in a run folder uses, then remove them if you agree."""
    from robustbench_nas.core.text import counted
    from robustbench_nas.store.cleaning import remove_stages, unused_stages
    from robustbench_nas.store.run_folder import RunFolder

    run = RunFolder(folder)
    stages = unused_stages(run)
    if not stages:
        typer.echo("Every stage is in use. There is nothing to remove.")
        return
    typer.echo("\n".join(f"{decimal(stage.size):>10}  {stage.key}" for stage in stages))
    typer.echo(f"No plan uses {counted(len(stages), 'stage')}, of {decimal(sum(s.size for s in stages))}.")
    if not (yes or (sys.stdin.isatty() and typer.confirm("Remove them?", err=True))):
        typer.echo("Nothing was removed. To remove them, add --yes.")
        return
    removed = remove_stages(run, stages)
    typer.echo(f"Removed {counted(len(removed), 'stage')}, of {decimal(sum(s.size for s in removed))}.")
