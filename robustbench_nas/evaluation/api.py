"""`rb.evaluate`: several attacks on one model, and their joint verdict."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.results import Caveat, Outcome
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.verdict import compare_outcomes, worst_case, worst_case_accuracy
from robustbench_nas.data.checking import checked_images
from robustbench_nas.data.images import Images
from robustbench_nas.evaluation.attacker_files import outside_a_grid
from robustbench_nas.evaluation.evaluator import Receiver, run_attack, setting_caveats
from robustbench_nas.evaluation.inspection import inspect_model
from robustbench_nas.models.normalize import Normalized
from robustbench_nas.models.probing import normalises
from robustbench_nas.plugins.components import create, resolve
from robustbench_nas.runtime.devices import device_of, pick_device

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True)
class Evaluation:
    clean_accuracy: float
    robust_accuracy: float
    """The share of images that are correct clean and under every attack."""
    attack_accuracy: dict[str, float]
    """The accuracy under each attack alone, by the name that it was given."""
    warnings: list[Caveat]
    """Reasons to doubt the figures, each with a stable `code` and a `message`."""
    robust: Tensor = field(repr=False)
    """For each image, whether it is correct clean and under every attack."""


def evaluate(
    model: nn.Module,
    images: Tensor | np.ndarray,
    labels: Tensor | np.ndarray,
    *,
    eps: float | str,
    norm: str = "linf",
    attacks: Sequence[str] = ("cascade",),
    seed: int = 0,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
) -> Evaluation:
    """Measure how many images `model` classifies correctly under every one of `attacks`.

    `images` has shape (N, C, H, W), as floats in [0, 1] or uint8. If the model expects normalised
    input, pass `mean` and `std`. `device` defaults to where the model is. The model and the global
    random state are left as they were. Bad input raises `InputError`.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    if not isinstance(seed, Integral):
        raise InputError(f"The seed must be a whole number, not {seed!r}.")
    threat, checked = ThreatModel.parse(eps, norm), checked_images(images, labels)
    if mean is not None or std is not None:
        if normalises(model, checked.batch(torch.arange(1), "cpu").shape[1:]):
            raise InputError("This model already normalises its input. Leave mean and std out.")
        model = Normalized(model, mean, std)
    return evaluate_images(
        model,
        checked,
        resolve_attacks([attacks] if isinstance(attacks, str) else attacks, threat),
        threat,
        seed=int(seed),
        device=pick_device(device_of(model) if device is None else device),
        batch_size=batch_size,
    )


def resolve_attacks(
    texts: Sequence[str], threat: ThreatModel, model_file: Path | None = None
) -> dict[str, Component]:
    """Check every attack before any runs."""
    if not texts:
        raise InputError("Name at least one attack, such as 'cascade'.")
    attacks = {text: outside_a_grid(resolve("attacks", text), model_file) for text in texts}
    for attack in attacks.values():
        setting_caveats(create("attacks", attack), threat)
    return attacks


def evaluate_images(
    model: nn.Module,
    images: Images,
    attacks: Mapping[str, Component],
    threat: ThreatModel,
    *,
    seed: int,
    device: torch.device,
    batch_size: int | None,
    progress: Callable[[str, float], None] = lambda _name, _share: None,
    receive: Receiver | None = None,
) -> Evaluation:
    clean = inspect_model(model, images, threat, seed=seed, device=device, batch_size=batch_size)
    run = partial(run_attack, model, images, seed=seed, device=device, batch_size=batch_size, receive=receive)
    attacked = [
        run(attack, threat, progress=partial(progress, name)).model_copy(update={"attack": name})
        for name, attack in attacks.items()
    ]
    return _summarise(clean, attacked)


def _summarise(clean: Outcome, attacked: list[Outcome]) -> Evaluation:
    mask = worst_case([clean, *attacked])
    own = [
        Caveat(code=caveat.code, message=f"{outcome.attack}: {caveat.message}")
        for outcome in attacked
        for caveat in outcome.warnings
    ]
    return Evaluation(
        clean_accuracy=clean.accuracy,
        robust_accuracy=worst_case_accuracy([clean, *attacked]),
        attack_accuracy={outcome.attack: worst_case_accuracy([clean, outcome]) for outcome in attacked},
        warnings=[*clean.warnings, *own, *compare_outcomes([clean, *attacked])],
        robust=torch.tensor([bit == "1" for bit in reversed(f"{mask:0{clean.images}b}")]),
    )
