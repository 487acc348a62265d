"""rbnas search and rbnas train: one stage of a grid that the flags describe."""

from pathlib import Path
from typing import Annotated, Any

import typer

from robustbench_nas.cli.options import DataDir, Dataset, Device, DryRun, Eps, Norm, Settings, Yes, stderr
from robustbench_nas.core.text import printable

Defense = Annotated[str, typer.Option(help="The defense to train with.")]
Seed = Annotated[int, typer.Option(min=0, max=9999)]
Out = Annotated[Path, typer.Option(help="The run folder.")]


def search(
    dataset: Dataset,
    eps: Eps,
    strategy: Annotated[str, typer.Option(help="Such as abandit, or abandit:repeats=1.")] = "abandit",
    defense: Defense = "fgsm-rs",
    norm: Norm = "linf",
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
        "search": {"defense": defense},
    }
    _run_one("search", keys, seed, settings, out, data_dir, device, dry_run, yes)


def train(
    model: Annotated[
        str, typer.Argument(help="A genotype file, a model's name, timm:NAME or file.py:factory.")
    ],
    dataset: Dataset,
    eps: Eps,
    defense: Defense = "pgd",
    norm: Norm = "linf",
    seed: Seed = 0,
    settings: Settings = None,
    out: Out = Path("runs/train"),
    data_dir: DataDir = None,
    device: Device = "auto",
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Train one network, and print the path of its model file."""
    keys = {"dataset": dataset, "eps": eps, "norm": norm, "models": model, "defenses": defense}
    _run_one("train", keys, seed, settings, out, data_dir, device, dry_run, yes)


def _run_one(
    kind: str,
    keys: dict[str, Any],
    seed: int,
    settings: list[str] | None,
    out: Path,
    data_dir: Path | None,
    device: str,
    dry_run: bool,
    yes: bool,
) -> None:
    from robustbench_nas.cli.launch import launch
    from robustbench_nas.execution.options import Execution, check_execution
    from robustbench_nas.grids.grid import settle_grid
    from robustbench_nas.planning.plan import make_plan
    from robustbench_nas.store.run_folder import RunFolder

    grid = settle_grid(keys | {"ranking_attack": ""}, Path(f"rbnas {kind}"), None, settings or (), seed + 1)
    execution = Execution(device=device, data_dir=data_dir and data_dir.absolute(), workers=1, threads=1)
    check_execution(execution)
    # No evaluation will run, so the data needs no test images.
    whole = make_plan(grid, (), execution.data_dir, judged_on="train")
    wanted = whole.tables[0].rows[-1].runs[seed]
    key = wanted.search if kind == "search" and wanted.search else wanted.model
    run = RunFolder(out)
    launch(run, grid, whole.leading_to(key), execution, dry_run=dry_run, yes=yes)
    stage = run.stage(key)
    if (record := stage.record()) is None:
        raise typer.Exit(1)
    for warning in record.result.warnings:
        stderr().print(printable(f"Warning ({warning.code}): {warning.message}"))
    print(stage.genotype_file if kind == "search" else stage.model_file)
