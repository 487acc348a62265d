"""The options that `evaluate` and `compare-attacks` share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from robustbench_nas.cli.options import Machine, Workers
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.request import Checkpoint, ModelsUnderTest, Request
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import parse_number
from robustbench_nas.plugins.threats import resolve_threat


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions(Machine):
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL...",
            help="A model file, FILE.onnx, a name, file.py:factory, timm:NAME, torchvision:NAME or hf:REPO.",
        ),
    ]
    dataset: Annotated[str, typer.Option(help="A dataset's name, an image folder or a file.")]
    eps: Annotated[
        list[str], typer.Option(help="The budget, such as 0.3, 8/255, or l2:0.5 with its norm. Repeatable.")
    ]
    norm: Annotated[str, typer.Option(help="linf, l2, l1, l0, patch or a plugin.")] = "linf"
    weights: Annotated[list[Path] | None, typer.Option(help="A checkpoint for MODEL. Repeatable.")] = None
    label: Annotated[list[str] | None, typer.Option(help="What the report calls each model. Repeatable.")] = (
        None
    )
    limit: Annotated[int | None, typer.Option(min=1, help="Use only the first N test images.")] = None
    mean: Annotated[str | None, typer.Option(help="The mean that MODEL expects removed: M or R,G,B.")] = None
    std: Annotated[str | None, typer.Option(help="The deviation to divide by: S or R,G,B.")] = None
    see_through: Annotated[
        bool, typer.Option(help="If MODEL hides its gradients, attack a stand-in that does not.")
    ] = True
    averaged_passes: Annotated[
        int | None, typer.Option(min=1, help="How many passes of a random model attacks average.")
    ] = None
    seed: Annotated[int, typer.Option(help="The attacks' random streams derive from it.")] = 0
    batch_size: Annotated[int | None, typer.Option(min=1, help="It halves if memory runs out.")] = None
    workers: Workers = None
    threads: Annotated[
        int | None, typer.Option(min=1, max=256, help="CPU threads of each worker.", show_default="1")
    ] = None

    def request(self, sigma: str | None = None, **asked: Any) -> Request:
        resolve_threat(self.norm, Path())
        budgets = (budget.rpartition(":") for budget in self.eps)
        threats = dict.fromkeys(ThreatModel.parse(eps, own.strip() or self.norm) for own, _, eps in budgets)

        shared = {
            name: getattr(self, name) for name in ("seed", "see_through", "averaged_passes", "batch_size")
        }
        return Request(threats=[threat.smoothed(sigma) for threat in threats], **shared, **asked)

    def under_test(self, stand_in: str | None = None) -> ModelsUnderTest:
        """Pairs one model with each file of weights, or several models with one file each."""
        models, weights = self.models, self.weights or []
        if len(models) > 1 and len(weights) not in (0, len(models)):
            raise InputError(f"Give --weights once for each of the {len(models)} models, or give one model.")
        count = max(len(models), len(weights))
        files: list[str | None] = [str(file) for file in weights] or [None] * count
        pairs = list(zip(models * (count // len(models)), files, strict=True))
        names = self.label or [f"{model} ({file})" if file else model for model, file in pairs]
        if len(set(names)) != count or len(names) != count:
            raise InputError(
                f"Give each of the {count} models once and, if any has a --label, another to each."
            )
        checkpoints = [Checkpoint(*pair, name) for pair, name in zip(pairs, names, strict=True)]
        mean, std = _numbers("--mean", self.mean), _numbers("--std", self.std)
        return ModelsUnderTest(checkpoints, self.dataset, self.limit, mean, std, stand_in)


def _numbers(flag: str, text: str | None) -> list[float] | None:
    if text is None:
        return None
    try:
        return [parse_number(part) for part in text.strip("[]() ").replace(",", " ").split()]
    except ValueError:
        raise InputError(
            f"{flag} is one number, or one a channel like 0.49,0.48,0.45, not {text!r}."
        ) from None
