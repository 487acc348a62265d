"""rbnas evaluate: models that come with their weights, under one threat model or several."""

from __future__ import annotations

import json
import sys
import tempfile
from contextlib import ExitStack, redirect_stdout
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from robustbench_nas.cli import evaluation_options as shared
from robustbench_nas.cli.evaluation_output import print_summary, progress_bars, summary_of
from robustbench_nas.cli.options import DataDir, Dataset, Device, Json, Norm, stderr, stdout
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.text import printable

if TYPE_CHECKING:
    from robustbench_nas.api.runs import Run
    from robustbench_nas.cli.stored_evaluation import Checkpoint
    from robustbench_nas.core.threat import ThreatModel
    from robustbench_nas.execution.options import Execution

BELOW_THRESHOLD = 3


def evaluate(
    models: shared.Models,
    dataset: Dataset,
    eps: shared.Budgets,
    weights: shared.Weights = None,
    norm: Norm = "linf",
    attack: Annotated[
        list[str] | None, typer.Option(help="Such as pgd:steps=20. Repeatable.", show_default="cascade")
    ] = None,
    limit: shared.Limit = None,
    mean: shared.Mean = None,
    std: shared.Std = None,
    target: Annotated[
        str | None, typer.Option(metavar="random|next|N", help="Run each attack toward this class too.")
    ] = None,
    distances: Annotated[
        bool,
        typer.Option("--distances", help="Find each image's smallest perturbation, for a curve over eps."),
    ] = False,
    corruptions: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Also judge these, laid out as CIFAR-10-C or ImageNet-C."),
    ] = None,
    out: shared.Out = None,
    label: shared.Labels = None,
    workers: shared.Workers = None,
    threads: shared.Threads = None,
    fail_under: Annotated[
        str | None, typer.Option(help="Exit with code 3 below this robust accuracy: 0.8, 80 or 80%.")
    ] = None,
    save_images: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write adversarial.npz and examples.png here.")
    ] = None,
    see_through: shared.SeeThrough = True,
    stand_in: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", help="Follow this model's gradients. It shares --weights, --mean and --std."
        ),
    ] = None,
    averaged_passes: shared.AveragedPasses = None,
    seed: int = 0,
    batch_size: shared.BatchSize = None,
    data_dir: DataDir = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Measure a model's robust accuracy, and warn of whatever could make it wrong."""
    threats, threshold = shared.threats_of(eps, norm), _share(fail_under)
    keys = {
        "dataset": dataset,
        "attacks": list(dict.fromkeys(attack or ["cascade"])),
        "test_images": limit,
        "mean": shared.numbers_of("--mean", mean),
        "std": shared.numbers_of("--std", std),
        "target": int(target) if target and target.isdecimal() else target,
        "distances": distances,
        "corruptions": corruptions and str(corruptions),
        "keep_images": save_images is not None,
        "see_through": see_through,
        "stand_in": stand_in,
        "averaged_passes": averaged_passes,
        "test_batch_size": batch_size,
    }

    from robustbench_nas.cli.stored_evaluation import checkpoints
    from robustbench_nas.execution.options import Execution

    judged = checkpoints(models, weights or (), label or ())
    is_single = len(judged) * len(threats) == 1
    if save_images and not is_single:
        raise InputError("--save-images is for one model at one eps. Give each a command of its own.")
    execution = Execution(
        device=device, data_dir=data_dir and data_dir.absolute(), workers=workers, threads=threads or 1
    )
    if is_single and not (out or distances or corruptions or workers or threads):
        # Users' code may print, and standard output is for the result.
        with redirect_stdout(sys.stderr):
            summary = _directly(judged[0], threats[0], keys, seed, execution, save_images)
        summary |= {"model": label[0] if label else models[0]}
        summaries = [summary]
        if as_json:
            typer.echo(json.dumps(summary))
        else:
            print_summary(summary, threats[0])
    else:
        summaries = _as_stages(judged, threats, keys, seed, execution, save_images, out, as_json)
    if (lowest := min(summary["robust_accuracy"] for summary in summaries)) < threshold - 1e-12:
        stderr().print(f"Robust accuracy {lowest:.2%} is below {threshold:.2%}.")
        raise typer.Exit(BELOW_THRESHOLD)


def _directly(
    judged: Checkpoint,
    threat: ThreatModel,
    keys: dict[str, Any],
    seed: int,
    execution: Execution,
    save_images: Path | None,
) -> dict[str, Any]:
    """In this process, with all its threads, and storing nothing."""
    from robustbench_nas.core.genotype import NetworkSize
    from robustbench_nas.data.datasets import load_split, open_dataset, resolve_dataset
    from robustbench_nas.evaluation.api import evaluate_images, resolve_attacks
    from robustbench_nas.evaluation.session import Conditions
    from robustbench_nas.models.io.checkpoints import split_key
    from robustbench_nas.models.io.loading import open_model
    from robustbench_nas.runtime.devices import pick_device

    weights = Path(judged.weights) if judged.weights else None
    attacks = resolve_attacks(keys["attacks"], [threat], split_key(weights or Path(judged.model))[0])
    device = pick_device(execution.device)
    data = open_dataset(resolve_dataset(keys["dataset"]), execution.data_dir)
    opening = partial(
        open_model, dataset=data, weights=weights, mean=keys["mean"], std=keys["std"], size=NetworkSize()
    )
    network = opening(judged.model)
    conditions = Conditions(
        seed=seed,
        device=device,
        batch_size=keys["test_batch_size"],
        see_through=keys["see_through"],
        stand_in=opening(keys["stand_in"]) if keys["stand_in"] else None,
        averaged_passes=keys["averaged_passes"],
    )
    images, examples = load_split(data, "test", keys["test_images"]), None
    with ExitStack() as stack:
        if save_images:
            from robustbench_nas.evaluation.examples import collecting

            examples = stack.enter_context(collecting(images, save_images))
        result = evaluate_images(
            network,
            images,
            attacks,
            [threat],
            conditions,
            targets=keys["target"],
            progress=stack.enter_context(progress_bars()),
            receive=examples.receive if examples else None,
            needs_strong_images=examples is not None,
        )
        if examples:
            examples.save()
    return summary_of(result, judged.model, data.info.name, threat, seed)


def _as_stages(
    judged: list[Checkpoint],
    threats: list[ThreatModel],
    keys: dict[str, Any],
    seed: int,
    execution: Execution,
    save_images: Path | None,
    out: Path | None,
    as_json: bool,
) -> list[dict[str, Any]]:
    from robustbench_nas.cli.stored_evaluation import run_evaluation, stored_result
    from robustbench_nas.reporting.terminal import print_details

    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        folder = out or Path(scratch)
        run, is_done = run_evaluation(judged, threats, keys, seed=seed, out=folder, execution=execution)
        report = run.own_report()
        if out:
            run.report()
        if not is_done:
            raise typer.Exit(1)
        rows = run.plan.tables[0].rows
        summaries = [
            summary_of(stored_result(run, row), row.network, row.dataset, row.threat, seed) for row in rows
        ]
        if save_images:
            _save_stored_images(run, save_images)
    if as_json:
        details = {"details": [table.model_dump(mode="json") for table in report.details]}
        typer.echo(
            json.dumps(
                (summaries[0] if len(rows) == 1 else {"format": 1, "evaluations": summaries}) | details
            )
        )
        return summaries
    for row, summary in zip(rows, summaries, strict=True):
        print_summary(summary, row.threat)
    print_details(report, stdout(), only=["distances", "norms", "corruptions"])
    where = f"The report is in {run.folder.report_folder}; start with index.html." if out else None
    typer.echo(printable(f"\n{where or 'For a report with plots, and to be able to resume, add --out DIR.'}"))
    return summaries


def _save_stored_images(run: Run, folder: Path) -> None:
    import torch

    from robustbench_nas.evaluation.examples import collecting
    from robustbench_nas.stages.inputs import open_data
    from robustbench_nas.store.arrays import read_arrays

    (stages,) = run.plan.tables[0].rows[0].runs
    _, images = open_data(run.plan.specs[stages.clean].data, run.execution.data_dir)
    with collecting(images, folder) as examples:
        for file in (file for key in stages.attacks.values() for file in run.folder.stage(key).images_files):
            rows, x_adv = (torch.from_numpy(read_arrays(file)[name]) for name in ("rows", "images"))
            examples.receive(rows, x_adv, torch.ones_like(rows, dtype=torch.bool))
        examples.save()


def _share(text: str | None) -> float:
    """A number above 1, or with a percent sign, is in percent."""
    from robustbench_nas.core.values import parse_number

    if text is None:
        return 0.0
    try:
        value = parse_number(text.strip().removesuffix("%"))
    except ValueError:
        value = -1
    if not 0 <= value <= 100:
        raise InputError(f"--fail-under is an accuracy such as 0.8 or 80%, not {text!r}.")
    return value / 100 if value > 1 or "%" in text else value
