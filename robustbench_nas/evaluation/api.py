"""`rb.evaluate`: several attacks on one model, under one threat model or several."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robustbench_nas.attacks.protocol import Attack
from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.results import Outcome
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.data.images import Images, TensorImages
from robustbench_nas.evaluation.arguments import Statistic, UsersImages, checked_arguments
from robustbench_nas.evaluation.attacker_files import outside_a_grid
from robustbench_nas.evaluation.batching import image_shape
from robustbench_nas.evaluation.evaluator import Extras, Receiver, attack_in, setting_caveats
from robustbench_nas.evaluation.inspection import inspect_in
from robustbench_nas.evaluation.result import Evaluation, class_accuracies, summarise
from robustbench_nas.evaluation.session import Conditions, Session, opened
from robustbench_nas.evaluation.subject import GradientWatch
from robustbench_nas.evaluation.targets import TARGETED, choose_targets
from robustbench_nas.plugins.components import create, resolve
from robustbench_nas.plugins.objects import label, named

_MOST_VALUES_KEPT = 2**26  # That is 256 MB of pixels.


def evaluate(
    model: nn.Module,
    images: UsersImages,
    labels: Tensor | np.ndarray | None = None,
    *,
    eps: float | str | Mapping[str, float | str],
    norm: str = "linf",
    attacks: Sequence[str | Attack] | str | Attack = ("cascade",),
    targets: Any = None,
    seed: int = 0,
    mean: Statistic = None,
    std: Statistic = None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    see_through: bool = True,
    stand_in: nn.Module | None = None,
    averaged_passes: int | None = None,
    keep_images: bool | None = None,
) -> Evaluation:
    """Measure how many images `model` classifies correctly under every one of `attacks`.

    `images` has shape (N, C, H, W), as floats in [0, 1] or uint8. It may also be a torch `Dataset` or
    `DataLoader`, which holds the labels. If the model expects normalised input, pass `mean` and `std`.
    An attack is a name, `file.py:name`, or a function `(model, x, y, threat, generator) -> x_adv`.

    For the worst case over several norms, `eps` is a dict such as {"linf": 8 / 255, "l2": 0.5}. With
    `targets`, each attack also runs toward them: "random", "next", a class, or a class for each image.

    If the model hides its gradients, attacks follow a stand-in that does not. `see_through=False` turns that
    off, and `stand_in` is a module of your own whose gradients they follow. Attacks on a random model see
    the mean of `averaged_passes`. `keep_images` says whether the result holds the adversarial images; by
    default it does for up to 256 MB of images that are in memory already.

    `device` defaults to where the model is. The model and the global random state are left as they were.
    Bad input raises `InputError`.

    >>> def brighten(model, x, y, threat, generator):
    ...     return threat.project(x + threat.eps, x)
    >>> result = rb.evaluate(model, images, labels, eps="8/255", attacks=["pgd:steps=5", brighten])
    >>> list(result.attack_accuracy)
    ['pgd:steps=5', 'brighten']
    """
    threats = _threats(eps, norm)
    # An object can be found by its text only for as long as this list keeps the text.
    texts = [named("attacks", attack) for attack in _as_list(attacks)]
    resolved = resolve_attacks(texts, threats)
    model, checked, conditions = checked_arguments(
        model,
        images,
        labels,
        mean=mean,
        std=std,
        seed=seed,
        device=device,
        see_through=see_through,
        stand_in=stand_in,
        batch_size=batch_size,
        averaged_passes=averaged_passes,
    )
    values = len(checked) * image_shape(checked).numel()
    is_affordable = isinstance(checked, TensorImages) and values <= _MOST_VALUES_KEPT
    kept = _KeptImages(checked) if keep_images or (keep_images is None and is_affordable) else None
    result = evaluate_images(
        model,
        checked,
        resolved,
        threats,
        conditions,
        targets=targets,
        receive=kept.receive if kept else None,
        needs_strong_images=bool(keep_images),
    )
    return replace(result, adversarial=kept.pixels if kept else None)


def _threats(eps: Any, norm: str) -> list[ThreatModel]:
    if not isinstance(eps, Mapping):
        return [ThreatModel.parse(eps, norm)]
    if not eps or norm != "linf":
        raise InputError(
            'As a dict, eps names the norms itself, as in {"linf": 0.03, "l2": 0.5}. Leave norm out.'
        )
    return [ThreatModel.parse(budget, name) for name, budget in eps.items()]


def _as_list(attacks: Any) -> list[Any]:
    return list(attacks) if isinstance(attacks, Iterable) and not isinstance(attacks, str) else [attacks]


class _KeptImages:
    """Each image's first version that broke the model, or else its latest."""

    @torch.inference_mode(False)  # The attacks, which fill these tensors, run outside the caller's mode.
    def __init__(self, images: Images) -> None:
        self.pixels = torch.empty(len(images), *image_shape(images))
        self._broken = torch.zeros(len(images), dtype=torch.bool)

    def receive(self, rows: Tensor, x_adv: Tensor, broken: Tensor) -> None:
        open_rows = ~self._broken[rows]
        self.pixels[rows[open_rows]] = x_adv[open_rows]
        self._broken[rows] |= broken


def _if_broken(receive: Receiver, rows: Tensor, x_adv: Tensor, broken: Tensor) -> None:
    """A targeted attack's failure is no image's best try."""
    receive(rows[broken], x_adv[broken], broken[broken])


def resolve_attacks(
    texts: Sequence[str], threats: Sequence[ThreatModel], model_file: Path | None = None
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
        for threat in threats:
            setting_caveats(create("attacks", attack), threat)
        attacks[name if uses[name] == 1 else f"{name} ({uses[name]})"] = attack
    return attacks


def evaluate_images(
    model: nn.Module,
    images: Images,
    attacks: Mapping[str, Component],
    threats: Sequence[ThreatModel],
    conditions: Conditions,
    *,
    targets: Any = None,
    progress: Callable[[str, float], None] = lambda _name, _share: None,
    receive: Receiver | None = None,
    needs_strong_images: bool = False,
) -> Evaluation:
    by_threat: list[list[Outcome]] = []
    targeted: dict[str, Outcome] = {}
    with opened(model, images, threats[0], conditions) as first:
        watch, predictions = GradientWatch(first.device), first.clean.predicted.clone()
        aims = None if targets is None else choose_targets(targets, images.labels, first.classes, first.seed)
        unbroken = first.clean.correct.clone()
        sessions = [first, *map(first.under, threats[1:])]

        def run(session: Session, attack: Component, name: str, toward: Tensor | None) -> Outcome:
            extras = Extras(
                targets=toward,
                receive=receive if toward is None or not receive else partial(_if_broken, receive),
                needs_strong_images=needs_strong_images,
                progress=partial(progress, name),
                watch=watch,
            )
            outcome, found = attack_in(session, attack, extras)
            changed = unbroken if toward is None else unbroken & ~found["correct"]
            predictions[changed] = found["predicted"][changed]
            unbroken.logical_and_(found["correct"])
            return outcome.model_copy(update={"attack": name})

        named_runs = [
            {
                name + f" ({session.threat.norm})" * (len(threats) > 1): attack
                for name, attack in attacks.items()
            }
            for session in sessions
        ]
        for session, runs in zip(sessions, named_runs, strict=True):
            by_threat.append([run(session, attack, name, None) for name, attack in runs.items()])
        for session, runs in zip(sessions, named_runs, strict=True) if aims is not None else ():
            targeted |= {name: run(session, runs[name], name + TARGETED, aims) for name in runs}
        # The attacks have seen far more gradients than the probes would. If all were sound, a CPU saves time.
        clean = inspect_in(first, screen_first=first.device.type == "cpu" and not watch.saw_fault)
    result = summarise(clean, by_threat, targeted)
    return replace(result, predictions=predictions, per_class=class_accuracies(result.robust, images.labels))
