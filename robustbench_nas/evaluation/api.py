"""`rb.evaluate`: several attacks on one model, and their joint verdict."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from robustbench_nas.attacks.protocol import Attack
from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.results import Caveat, Outcome
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.verdict import compare_outcomes, worst_case, worst_case_accuracy
from robustbench_nas.data.checking import checked_images, images_from
from robustbench_nas.data.images import Images
from robustbench_nas.evaluation.attacker_files import outside_a_grid
from robustbench_nas.evaluation.batching import image_shape
from robustbench_nas.evaluation.evaluator import Receiver, attack_in, setting_caveats
from robustbench_nas.evaluation.inspection import inspect_in
from robustbench_nas.evaluation.session import opened
from robustbench_nas.evaluation.subject import GradientWatch
from robustbench_nas.models.normalize import Normalized
from robustbench_nas.models.probing import normalises
from robustbench_nas.plugins.components import create, resolve
from robustbench_nas.plugins.objects import label, named
from robustbench_nas.runtime.devices import device_of, pick_device


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` found. Accuracies are fractions.

    >>> result = rb.evaluate(model, images, labels, eps=0.1, attacks=["fgsm", "pgd"])
    >>> result.robust_accuracy <= result.attack_accuracy["pgd"] <= result.clean_accuracy
    True
    >>> survivors = images[result.robust]
    >>> doubts = {warning.code: warning.message for warning in result.warnings}
    """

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
    images: Tensor | np.ndarray | Dataset | DataLoader,
    labels: Tensor | np.ndarray | None = None,
    *,
    eps: float | str,
    norm: str = "linf",
    attacks: Sequence[str | Attack] | str | Attack = ("cascade",),
    seed: int = 0,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    see_through: bool = True,
    stand_in: nn.Module | None = None,
) -> Evaluation:
    """Measure how many images `model` classifies correctly under every one of `attacks`.

    `images` has shape (N, C, H, W), as floats in [0, 1] or uint8. It may also be a torch `Dataset` or
    `DataLoader`, which holds the labels. If the model expects normalised input, pass `mean` and `std`.
    An attack is a name, `file.py:name`, or a function `(model, x, y, threat, generator) -> x_adv`.

    If the model hides its gradients, attacks follow a stand-in that does not. `see_through=False` turns that
    off, and `stand_in` is a module of your own whose gradients they follow.

    `device` defaults to where the model is. The model and the global random state are left as they were.
    Bad input raises `InputError`.

    >>> def brighten(model, x, y, threat, generator):
    ...     return threat.project(x + threat.eps, x)
    >>> result = rb.evaluate(model, images, labels, eps="8/255", attacks=["pgd:steps=5", brighten])
    >>> list(result.attack_accuracy)
    ['pgd:steps=5', 'brighten']
    """
    for role, module in (("model", model), ("stand-in", model if stand_in is None else stand_in)):
        if not isinstance(module, nn.Module):
            raise InputError(f"The {role} must be a torch.nn.Module, not a {type(module).__name__}.")
    if not isinstance(seed, Integral):
        raise InputError(f"The seed must be a whole number, not {seed!r}.")
    if not isinstance(see_through, bool):
        raise InputError("see_through is True or False. Give a module of your own as stand_in.")
    threat = ThreatModel.parse(eps, norm)
    # An object can be found by its text only for as long as this list keeps the text.
    texts = [named("attacks", attack) for attack in _as_list(attacks)]
    resolved, checked = resolve_attacks(texts, threat), _images(images, labels)
    if mean is not None or std is not None:
        if normalises(model, image_shape(checked)):
            raise InputError("This model already normalises its input. Leave mean and std out.")
        model = Normalized(model, mean, std)
        stand_in = None if stand_in is None else Normalized(stand_in, mean, std)
    return evaluate_images(
        model,
        checked,
        resolved,
        threat,
        seed=int(seed),
        device=pick_device(device_of(model) if device is None else device),
        batch_size=batch_size,
        see_through=see_through,
        stand_in=stand_in,
    )


def _as_list(attacks: Any) -> list[Any]:
    return list(attacks) if isinstance(attacks, Iterable) and not isinstance(attacks, str) else [attacks]


def _images(images: Any, labels: Any) -> Images:
    if labels is None:
        if isinstance(images, Tensor | np.ndarray):
            raise InputError("Give the labels after the images, or give a Dataset or DataLoader of both.")
        return images_from(images)
    if isinstance(images, Dataset | DataLoader):
        raise InputError(f"The {type(images).__name__} holds the labels itself. Leave `labels` out.")
    return checked_images(images, labels)


def resolve_attacks(
    texts: Sequence[str], threat: ThreatModel, model_file: Path | None = None
) -> dict[str, Component]:
    """Check every attack before any runs. Two objects of one name become "name" and "name (2)"."""
    if not texts:
        raise InputError("Name at least one attack, such as 'cascade'.")
    attacks: dict[str, Component] = {}
    uses: Counter[str] = Counter()
    for text in dict.fromkeys(texts):
        name = label(text)
        uses[name] += 1
        attack = outside_a_grid(resolve("attacks", text), model_file)
        setting_caveats(create("attacks", attack), threat)
        attacks[name if uses[name] == 1 else f"{name} ({uses[name]})"] = attack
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
    see_through: bool = True,
    stand_in: nn.Module | None = None,
    progress: Callable[[str, float], None] = lambda _name, _share: None,
    receive: Receiver | None = None,
) -> Evaluation:
    if stand_in is not None and not see_through:
        raise InputError(
            "A stand-in is a way to see through the model. Leave it out, or leave see-through on."
        )
    with opened(
        model,
        images,
        threat,
        seed=seed,
        device=device,
        batch_size=batch_size,
        see_through=see_through,
        stand_in=stand_in,
    ) as session:
        watch = GradientWatch(device)
        attacked = [
            attack_in(
                session, attack, progress=partial(progress, name), receive=receive, watch=watch
            ).model_copy(update={"attack": name})
            for name, attack in attacks.items()
        ]
        # The attacks have seen far more gradients than the probes would. If all were sound, a CPU saves time.
        clean = inspect_in(session, screen_first=device.type == "cpu" and not watch.saw_fault)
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
