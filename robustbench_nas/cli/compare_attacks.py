"""rbnas compare-attacks: what each attack finds, and at how many passes."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from robustbench_nas.cli import evaluation_options as shared
from robustbench_nas.cli.options import DataDir, Dataset, Device, Json, Norm, stdout
from robustbench_nas.core.text import printable

_USUAL = ["pgd", "apgd-ce", "apgd-t", "cascade"]


def compare_attacks(
    models: shared.Models,
    dataset: Dataset,
    eps: shared.Budgets,
    attack: Annotated[
        list[str] | None,
        typer.Option(help="A name or file.py:name. Repeatable.", show_default=", ".join(_USUAL)),
    ] = None,
    weights: shared.Weights = None,
    label: shared.Labels = None,
    norm: Norm = "linf",
    limit: shared.Limit = None,
    mean: shared.Mean = None,
    std: shared.Std = None,
    see_through: shared.SeeThrough = True,
    averaged_passes: shared.AveragedPasses = None,
    seed: int = 0,
    batch_size: shared.BatchSize = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The run folder.")] = Path("runs/compare-attacks"),
    workers: shared.Workers = None,
    threads: shared.Threads = None,
    data_dir: DataDir = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Count each attack's passes and successes on the same images. The same command resumes."""
    threats = shared.threats_of(eps, norm)
    keys = {
        "dataset": dataset,
        "attacks": list(dict.fromkeys(attack or _USUAL)),
        "compare_attacks": True,
        "test_images": limit,
        "mean": shared.numbers_of("--mean", mean),
        "std": shared.numbers_of("--std", std),
        "see_through": see_through,
        "averaged_passes": averaged_passes,
        "test_batch_size": batch_size,
    }

    from robustbench_nas.cli.stored_evaluation import checkpoints, run_evaluation
    from robustbench_nas.execution.options import Execution
    from robustbench_nas.reporting.terminal import print_details

    judged = checkpoints(models, weights or (), label or ())
    execution = Execution(
        device=device, data_dir=data_dir and data_dir.absolute(), workers=workers, threads=threads or 1
    )
    with redirect_stdout(sys.stderr):
        run, is_done = run_evaluation(judged, threats, keys, seed=seed, out=out, execution=execution)
        run.report()
    report = run.own_report()
    if as_json:
        (table,) = (table for table in report.details if table.name == "attacks")
        typer.echo(json.dumps({"format": 1, **table.model_dump(mode="json")}))
    else:
        print_details(report, stdout(), only=["attacks"])
        typer.echo(printable(f"\nThe plots are in {run.folder.report_folder}; start with index.html."))
    if not is_done:
        raise typer.Exit(1)
