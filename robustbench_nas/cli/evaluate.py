"""rbnas evaluate: one model under one threat model."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from robustbench_nas.cli.options import DataDir, Dataset, Device, Eps, Json, Norm, stderr, stdout
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.text import printable

if TYPE_CHECKING:
    from robustbench_nas.core.threat import ThreatModel
    from robustbench_nas.evaluation.api import Evaluation

BELOW_THRESHOLD = 3


def evaluate(
    model: Annotated[
        str,
        typer.Argument(help="A model file, a name, file.py:factory, timm:NAME, torchvision:NAME or hf:REPO."),
    ],
    dataset: Dataset,
    eps: Eps,
    weights: Annotated[Path | None, typer.Option(help="A checkpoint for MODEL.")] = None,
    norm: Norm = "linf",
    attack: Annotated[
        list[str] | None, typer.Option(help="Such as pgd:steps=20. Repeatable.", show_default="cascade")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use only the first N test images.")] = None,
    mean: Annotated[str | None, typer.Option(help="The mean that MODEL expects removed: M or R,G,B.")] = None,
    std: Annotated[str | None, typer.Option(help="The deviation to divide by: S or R,G,B.")] = None,
    fail_under: Annotated[
        str | None, typer.Option(help="Exit with code 3 below this robust accuracy: 0.8, 80 or 80%.")
    ] = None,
    save_images: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write adversarial.npz and examples.png here.")
    ] = None,
    see_through: Annotated[
        bool, typer.Option(help="If MODEL hides its gradients, attack a stand-in that does not.")
    ] = True,
    stand_in: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", help="Follow this model's gradients. It shares --weights, --mean and --std."
        ),
    ] = None,
    seed: int = 0,
    batch_size: Annotated[int | None, typer.Option(min=1, help="It halves if memory runs out.")] = None,
    data_dir: DataDir = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Measure a model's robust accuracy, and warn of whatever could make it wrong."""
    from robustbench_nas.core.threat import ThreatModel

    threat, threshold = ThreatModel.parse(eps, norm), _share(fail_under)
    means, stds = _numbers("--mean", mean), _numbers("--std", std)

    from robustbench_nas.core.genotype import NetworkSize
    from robustbench_nas.data.datasets import load_split, open_dataset, resolve_dataset
    from robustbench_nas.evaluation.api import evaluate_images, resolve_attacks
    from robustbench_nas.models.io.checkpoints import split_key
    from robustbench_nas.models.io.loading import open_model
    from robustbench_nas.runtime.devices import pick_device

    # Users' code may print, and standard output is for the result.
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        attacks = resolve_attacks(attack or ["cascade"], threat, split_key(weights or Path(model))[0])
        place = pick_device(device)
        data = open_dataset(resolve_dataset(dataset), data_dir)
        opening = partial(open_model, dataset=data, weights=weights, mean=means, std=stds, size=NetworkSize())
        network, other = opening(model), opening(stand_in) if stand_in else None
        images = load_split(data, "test", limit)
        examples = None
        if save_images:
            from robustbench_nas.evaluation.examples import collecting

            examples = stack.enter_context(collecting(images, save_images))
        result = evaluate_images(
            network,
            images,
            attacks,
            threat,
            seed=seed,
            device=place,
            batch_size=batch_size,
            see_through=see_through,
            stand_in=other,
            progress=stack.enter_context(_progress()),
            receive=examples.receive if examples else None,
        )
        if examples:
            examples.save()
    summary = _summary(result, model, data.info.name, threat, seed)
    if as_json:
        typer.echo(json.dumps(summary))
    else:
        _print(summary, threat)
    if result.robust_accuracy < threshold - 1e-12:
        stderr().print(f"Robust accuracy {result.robust_accuracy:.2%} is below {threshold:.2%}.")
        raise typer.Exit(BELOW_THRESHOLD)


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


def _numbers(flag: str, text: str | None) -> list[float] | None:
    from robustbench_nas.core.values import parse_number

    if text is None:
        return None
    try:
        return [parse_number(part) for part in text.strip("[]() ").replace(",", " ").split()]
    except ValueError:
        raise InputError(
            f"{flag} is one number, or one a channel like 0.49,0.48,0.45, not {text!r}."
        ) from None


@contextmanager
def _progress() -> Iterator[Callable[[str, float], None]]:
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


def _summary(result: Evaluation, model: str, dataset: str, threat: ThreatModel, seed: int) -> dict[str, Any]:
    from robustbench_nas.core.results import Outcome
    from robustbench_nas.reporting.uncertainty import Sample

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
        "robust_interval": Sample([int(Outcome.pack(robust), 16)], len(robust)).interval(),
        "warnings": [caveat.model_dump() for caveat in result.warnings],
        "robust": robust,
    }


def _print(summary: dict[str, Any], threat: ThreatModel) -> None:
    low, high = summary["robust_interval"]
    rows = [
        ("clean", summary["clean_accuracy"]),
        *summary["attack_accuracy"].items(),
        ("robust", summary["robust_accuracy"]),
    ]
    width = max(len(printable(name)) for name, _ in rows)
    lines = [f"  {printable(name):{width}}  {accuracy:7.2%}" for name, accuracy in rows]
    lines[-1] += f"  (worst case per image; 95% interval {low:.1%} to {high:.1%})"
    typer.echo(
        printable(f"{summary['model']} on {summary['images']} images of {summary['dataset']}, {threat}")
    )
    typer.echo("\n".join(lines))
    for warning in summary["warnings"]:
        stdout().print(printable(f"\nWarning ({warning['code']}): {warning['message']}"), style="bold yellow")
