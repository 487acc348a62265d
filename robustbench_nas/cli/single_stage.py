"""rbnas search and rbnas train: one stage of a grid that the flags describe."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from robustbench_nas.cli.launch import Launch
from robustbench_nas.cli.options import Machine, Out, Seed, stderr, tell
from robustbench_nas.execution.options import Execution
from robustbench_nas.store.stage_folder import StageFolder


@dataclass(frozen=True, kw_only=True)
class Problem:
    """The fields are keys of a grid."""

    dataset: Annotated[str | None, typer.Option(help="A dataset's name, an image folder or a file.")] = None
    eps: Annotated[str | None, typer.Option(help="The budget, such as 0.3, 8/255 or patch:5.")] = None
    norm: Annotated[
        str | None, typer.Option(help="linf, l2, l1, l0, patch or a plugin.", show_default="linf")
    ] = None
    time_budget: Annotated[
        str | None, typer.Option(metavar="TIME", help="How long the command may take, such as 15m or 2h.")
    ] = None

    def keys(self) -> dict[str, Any]:
        norm, _, eps = (self.eps or "").rpartition(":")
        return asdict(self) | ({"norm": norm.strip(), "eps": eps} if norm else {})


@dataclass(frozen=True, kw_only=True)
class Training(Problem):
    recipe: Annotated[str | None, typer.Option(help="Such as rice2020. It fills in what you leave out.")] = (
        None
    )
    defenses: Annotated[
        str | None, typer.Option("--defense", help="The defense to train with.", show_default="pgd")
    ] = None


def search(
    problem: Problem,
    strategy: Annotated[
        str | None, typer.Option(help="Such as abandit:repeats=1.", show_default="surrogate")
    ] = None,
    defense: Annotated[str | None, typer.Option(help="It trains the trials.", show_default="fgsm-rs")] = None,
    seed: Seed = 0,
    out: Out = Path("runs/search"),
    *,
    launch: Launch,
    machine: Machine,
) -> None:
    """Search for one genotype, show it, and print the path of its file."""
    from robustbench_nas.reporting.terminal import print_search

    keys = {"strategies": strategy, "search": None if defense is None else {"defense": defense}}
    stage = _finished("search", problem.keys() | keys, seed, out, launch, machine.execution())
    print_search(stage, stderr())
    print(stage.genotype_file)


def train(
    model: Annotated[
        str | None, typer.Argument(help="A genotype file, a model's name, timm:NAME or file.py:factory.")
    ] = None,
    *,
    training: Training,
    seed: Seed = 0,
    out: Out = Path("runs/train"),
    launch: Launch,
    machine: Machine,
) -> None:
    """Train one network, and print the path of its model file. It also runs under torchrun."""
    from robustbench_nas.api.torchrun import leading

    with leading() as processes:
        keys = training.keys() | {"models": model, "processes": processes if processes > 1 else None}
        execution = replace(machine.execution(), is_rank_zero=processes > 1)
        print(_finished("train", keys, seed, out, launch, execution).model_file)


def _finished(
    kind: Literal["search", "train"],
    keys: dict[str, Any],
    seed: int,
    out: Path,
    launch: Launch,
    execution: Execution,
) -> StageFolder:
    from robustbench_nas.api.runs import plan_alone

    run = plan_alone(kind, keys, launch.overrides(), seed, out, execution)
    launch.start(run)
    if (record := run.last_record()) is None:
        raise typer.Exit(1)
    if failure := getattr(record.result, "failure", None):
        tell(f"{failure} Its weights are in {run.folder.stage(run.last_key).model_file}.")
        raise typer.Exit(1)
    for warning in record.result.warnings:
        tell(f"Warning ({warning.code}): {warning.message}")
    return run.folder.stage(run.last_key)
