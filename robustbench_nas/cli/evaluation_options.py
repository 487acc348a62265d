"""The options that `evaluate` and `compare-attacks` share."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from robustbench_nas.core.errors import InputError

if TYPE_CHECKING:
    from robustbench_nas.core.threat import ThreatModel

Models = Annotated[
    list[str],
    typer.Argument(
        metavar="MODEL...",
        help="A model file, a name, file.py:factory, timm:NAME, torchvision:NAME or hf:REPO.",
    ),
]
Budgets = Annotated[
    list[str], typer.Option(help="The budget, such as 0.3, 8/255, or l2:0.5 with its norm. Repeatable.")
]
Weights = Annotated[list[Path] | None, typer.Option(help="A checkpoint for MODEL. Repeatable.")]
Labels = Annotated[list[str] | None, typer.Option(help="What the report calls each model. Repeatable.")]
Limit = Annotated[int | None, typer.Option(min=1, help="Use only the first N test images.")]
Mean = Annotated[str | None, typer.Option(help="The mean that MODEL expects removed: M or R,G,B.")]
Std = Annotated[str | None, typer.Option(help="The deviation to divide by: S or R,G,B.")]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Store, resume and report here. Commands add up.")
]
Workers = Annotated[
    int | None, typer.Option(min=1, help="Stages at once.", show_default="one per GPU or core")
]
Threads = Annotated[
    int | None, typer.Option(min=1, max=256, help="CPU threads of each worker.", show_default="1")
]
SeeThrough = Annotated[
    bool, typer.Option(help="If MODEL hides its gradients, attack a stand-in that does not.")
]
AveragedPasses = Annotated[
    int | None, typer.Option(min=1, help="How many passes of a random model attacks average.")
]
BatchSize = Annotated[int | None, typer.Option(min=1, help="It halves if memory runs out.")]


def threats_of(budgets: Sequence[str], norm: str) -> list["ThreatModel"]:
    from robustbench_nas.core.threat import ThreatModel

    ThreatModel.parse(0, norm)
    parts = (budget.rpartition(":") for budget in budgets)
    return list(dict.fromkeys(ThreatModel.parse(eps, own.strip() or norm) for own, _, eps in parts))


def numbers_of(flag: str, text: str | None) -> list[float] | None:
    from robustbench_nas.core.values import parse_number

    if text is None:
        return None
    try:
        return [parse_number(part) for part in text.strip("[]() ").replace(",", " ").split()]
    except ValueError:
        raise InputError(
            f"{flag} is one number, or one a channel like 0.49,0.48,0.45, not {text!r}."
        ) from None
