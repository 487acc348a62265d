"""rbnas search and rbnas train: one stage of a grid that the flags describe."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from robustbench_nas.cli.options import DataDir, Dataset, Device, DryRun, Eps, Settings, Yes, stderr
from robustbench_nas.core.text import printable

Norm = Annotated[str | None, typer.Option(help="linf, l2 or l1.", show_default="linf")]
Seed = Annotated[int, typer.Option(min=0, max=9999)]
Out = Annotated[Path, typer.Option(help="The run folder.")]


def search(
    dataset: Dataset,
    eps: Eps,
    strategy: Annotated[
        str | None, typer.Option(help="Such as abandit:repeats=1.", show_default="surrogate")
    ] = None,
    defense: Annotated[str | None, typer.Option(help="It trains the trials.", show_default="fgsm-rs")] = None,
    norm: Norm = None,
    seed: Seed = 0,
    settings: Settings = None,
    out: Out = Path("runs/search"),
    data_dir: DataDir = None,
    device: Device = "auto",
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Search for one genotype, and print the path of its file."""
    keys = {
        "dataset": dataset,
        "eps": eps,
        "norm": norm,
        "strategies": strategy,
        "search": None if defense is None else {"defense": defense},
    }
    _run_one("search", keys, seed, settings, out, data_dir, device, dry_run, yes)


def train(
    model: Annotated[
        str | None, typer.Argument(help="A genotype file, a model's name, timm:NAME or file.py:factory.")
    ] = None,
    dataset: Annotated[str | None, typer.Option(help="A dataset's name, an image folder or a file.")] = None,
    eps: Annotated[str | None, typer.Option(help="The perturbation budget, such as 0.3 or 8/255.")] = None,
    recipe: Annotated[
        str | None, typer.Option(help="Such as rice2020. It fills in what you leave out.")
    ] = None,
    defense: Annotated[
        str | None, typer.Option(help="The defense to train with.", show_default="pgd")
    ] = None,
    norm: Norm = None,
    seed: Seed = 0,
    settings: Settings = None,
    out: Out = Path("runs/train"),
    data_dir: DataDir = None,
    device: Device = "auto",
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Train one network, and print the path of its model file."""
    keys = {
        "dataset": dataset,
        "eps": eps,
        "norm": norm,
        "models": model,
        "defenses": defense,
        "recipe": recipe,
    }
    _run_one("train", keys, seed, settings, out, data_dir, device, dry_run, yes)


def _run_one(
    kind: Literal["search", "train"],
    keys: dict[str, Any],
    seed: int,
    settings: list[str] | None,
    out: Path,
    data_dir: Path | None,
    device: str,
    dry_run: bool,
    yes: bool,
) -> None:
    from robustbench_nas.api.runs import plan_alone
    from robustbench_nas.cli.launch import launch
    from robustbench_nas.execution.options import Execution

    execution = Execution(device=device, data_dir=data_dir and data_dir.absolute(), workers=1)
    run = plan_alone(kind, keys, settings or (), seed, out, execution)
    launch(run, dry_run=dry_run, yes=yes)
    stage = run.folder.stage(run.last_key)
    if (record := run.last_record()) is None:
        raise typer.Exit(1)
    for warning in record.result.warnings:
        stderr().print(printable(f"Warning ({warning.code}): {warning.message}"))
    print(stage.genotype_file if kind == "search" else stage.model_file)
