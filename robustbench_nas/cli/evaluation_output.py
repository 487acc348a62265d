"""What `rbnas evaluate` prints at its end."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import typer

from robustbench_nas.cli.options import stdout
from robustbench_nas.core.robustbench import WHY_AN_ESTIMATE
from robustbench_nas.core.text import printable

if TYPE_CHECKING:
    from robustbench_nas.api.named_evaluation import Evaluated


def summary_of(evaluated: Evaluated, seed: int) -> dict[str, Any]:
    model, dataset, threat, result, images = evaluated
    robust = result.robust.tolist()
    return {
        "format": 1,
        "model": model,
        "dataset": dataset,
        "norm": threat.norm,
        "eps": threat.eps,
        "smoothing": threat.smoothing and threat.smoothing.model_dump(),
        "seed": seed,
        "images": len(robust),
        "clean_accuracy": result.clean_accuracy,
        "attack_accuracy": result.attack_accuracy,
        "robust_accuracy": result.robust_accuracy,
        "robust_interval": result.interval,
        "certified_accuracy": result.certified_accuracy,
        "success_rate": result.success_rate,
        "per_class": result.per_class,
        "class_names": images.class_names or None,
        "balanced_accuracy": result.balanced_accuracy,
        "robustbench": place.model_dump() if (place := evaluated.placing) else None,
        "warnings": [warning.model_dump() for warning in result.warnings],
        "unreliable": result.unreliable,
        "robust": robust,
        "certified": None if result.certified is None else result.certified.tolist(),
        "broken_by": result.broken_by,
    }


def print_summary(evaluated: Evaluated) -> None:
    model, dataset, threat, result, images = evaluated
    rows = [
        ("clean", result.clean_accuracy),
        *result.attack_accuracy.items(),
        ("robust", result.robust_accuracy),
    ]
    width = max(len("balanced") * images.is_unequal, *(len(printable(name)) for name, _ in rows))
    lines = [f"  {printable(name):{width}}  {accuracy:7.2%}" for name, accuracy in rows]
    lines[-1] += "  (worst case per image; 95% interval {:.1%} to {:.1%})".format(*result.interval)
    if images.is_unequal:
        lines.append(
            f"  {'balanced':{width}}  {result.balanced_accuracy:7.2%}  (robust, as a mean over the classes)"
        )
    if result.certified_accuracy is not None:
        lines.append(f"  {'proved':{width}}  {result.certified_accuracy:7.2%}  (no attack can leave fewer)")
    for name, rate in result.success_rate.items():
        lines.append(f"  {printable(name)} took {rate:.2%} of the correct images to their targets")
    lines.append("The robust accuracy is an upper bound: a stronger attack may break more images.")
    if place := evaluated.placing:
        why = f" That is an estimate. {WHY_AN_ESTIMATE}" if place.is_estimate else ""
        lines.append(f"Among {place.source}, its place would be {place}.{why}")
    if result.unreliable:
        lines.append(f"It is unreliable here ({', '.join(result.unreliable)}). Do not report it.")
    typer.echo(
        "\n".join([printable(f"{model} on {len(result.robust)} images of {dataset}, {threat}"), *lines])
    )
    for warning in result.warnings:
        stdout().print(printable(f"\nWarning ({warning.code}): {warning.message}"), style="bold yellow")
