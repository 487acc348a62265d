"""`rb.evaluate`, and the other calls that evaluate a module of the user's on their images."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from robustbench_nas.api.arguments import Arguments
from robustbench_nas.attacks.protocol import Attack
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.manifest import CERTIFY
from robustbench_nas.core.paths import PathLike
from robustbench_nas.core.request import Checkpoint, ModelsUnderTest, Request
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.warning_codes import Code
from robustbench_nas.data.checking import checked_images, images_from
from robustbench_nas.data.images import Images, TensorImages
from robustbench_nas.data.in_memory import Tensors
from robustbench_nas.evaluation.batching import image_shape
from robustbench_nas.evaluation.in_memory import InMemory, job_of
from robustbench_nas.evaluation.measurements.certify import Certify
from robustbench_nas.evaluation.measurements.distances import Distances
from robustbench_nas.evaluation.result import Evaluation
from robustbench_nas.evaluation.session import Conditions, opened
from robustbench_nas.evaluation.targets import choose_targets
from robustbench_nas.execution.options import Execution
from robustbench_nas.models.borrowing import frozen_copy
from robustbench_nas.models.normalize import Normalized, PerChannel
from robustbench_nas.models.probing import normalises
from robustbench_nas.runtime.devices import device_of, pick_device

if TYPE_CHECKING:
    from robustbench_nas.api.stored_evaluation import StoredEvaluation

UsersImages = Tensor | np.ndarray | Dataset | DataLoader
USUAL_RIVALS = ("pgd", "apgd-ce", "apgd-t", "cascade")
_MOST_VALUES_KEPT = 2**26  # That is 256 MB of pixels.
_MOST_STREAMED_BYTES_IN_MEMORY = 2**24


def evaluate(
    model: nn.Module,
    images: UsersImages,
    labels: Tensor | np.ndarray | None = None,
    *,
    eps: float | str | Mapping[Any, float | str],
    norm: Any = "linf",
    sigma: float | str | None = None,
    attacks: Sequence[str | Attack] | str | Attack = ("cascade",),
    certify: bool = False,
    measure: Any = (),
    targets: Any = None,
    seed: int = 0,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    see_through: bool = True,
    stand_in: nn.Module | None = None,
    averaged_passes: int | None = None,
    keep_images: bool | None = None,
    out: PathLike | None = None,
    label: str | None = None,
) -> Evaluation:
    """Measure how many images `model` classifies correctly under every one of `attacks`.

    `images` has shape (N, C, H, W), as floats in [0, 1] or uint8. It may also be a torch `Dataset` or
    `DataLoader`, which holds the labels. If the model expects normalised input, pass `mean` and `std`.
    An attack is a name, `file.py:name`, or a function `(model, x, y, threat, generator) -> x_adv`.

    `norm` is "linf", "l2", "l1", "l0" (any `eps` pixels), "patch" (a square of that side) or an `rb.Threat`.

    `certify` also proves what it can, for a lower bound beside the attacks' upper bound. With `sigma`,
    the model's smoothed classifier is attacked and certified in its place. That needs the norm "l2".

    `measure` names further measurements: "distances", "corruptions:folder=DIR", `file.py:name`, or a function
    `(model, x, y, threat, generator)` that gives a value for each image.

    With `out`, the evaluation is stored in that run folder under `label`, with a report, and the same call
    resumes it. Give each model its own `label`. The adversarial images are then returned only if
    `keep_images` is true, and an image that no attack broke is returned unchanged.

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
    arguments = Arguments(lone_split="test", fingerprints=out is not None)
    proves = bool(certify) or sigma is not None
    request = Request(
        threats=[threat.smoothed(sigma) for threat in _threats(eps, norm, arguments)],
        attacks=arguments.names("attacks", _as_list(attacks)),
        measurements=arguments.names("measurements", [*_as_list(measure), *[CERTIFY] * proves]),
        targets=targets,
        seed=seed,
        see_through=see_through,
        averaged_passes=averaged_passes,
        batch_size=batch_size,
        keeps_images=bool(keep_images),
    )
    if not request.attacks:
        raise InputError("Name at least one attack, such as 'cascade'.")
    evaluation = InMemory(request)
    given = _checked(model, images, labels, mean, std, device, stand_in)
    values = len(given.images) * image_shape(given.images).numel()
    is_affordable = not out and isinstance(given.images, TensorImages) and values <= _MOST_VALUES_KEPT
    kept = _KeptImages(given.images) if keep_images or (keep_images is None and is_affordable) else None
    receive = kept.receive if kept else None
    if out is None:
        result = evaluation.run(given.model, given.images, given.conditions(request), receive=receive)
    else:
        with given.stored(request, arguments, label or type(model).__name__, out) as stored:
            result = stored.evaluation(stored.rows)
            if kept:
                kept.pixels = given.images.batch(torch.arange(len(given.images)), "cpu")
                stored.give_images(kept.receive)
    return replace(result, adversarial=kept.pixels if kept else None)


def distances(
    model: nn.Module,
    images: UsersImages,
    labels: Tensor | np.ndarray | None = None,
    *,
    norm: str = "linf",
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    device: str | torch.device | None = None,
    stand_in: nn.Module | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    see_through: bool = True,
    averaged_passes: int | None = None,
) -> Tensor:
    """Find, for each image, the size of the smallest perturbation that makes `model` misclassify it.

    It is 0 for an image that is wrong already, and infinite if none was found. Each perturbation was
    checked on the model, so unless that is random the true distance is no larger. Doubts come as Python
    warnings. The other arguments are those of `evaluate`.

    >>> found = rb.distances(model, images, labels, norm="l2")
    >>> accuracy_by_eps = {eps: (found > eps).float().mean() for eps in (0.1, 0.2, 0.5)}
    """
    request = Request(
        threats=[ThreatModel.parse(0, norm)],
        seed=seed,
        batch_size=batch_size,
        see_through=see_through,
        averaged_passes=averaged_passes,
    )
    request.threats[0].refuse_unless_served(Distances, "rb.distances")
    given = _checked(model, images, labels, mean, std, device, stand_in)
    with opened(given.model, given.images, request.threats[0], given.conditions(request)) as session:
        measured, found = Distances().run(session, job_of(session))
    for warning in measured.warnings:
        warnings.warn(f"{warning.code}: {warning.message}", stacklevel=2)
    return found["distance"]


def certify(
    model: nn.Module,
    images: UsersImages,
    labels: Tensor | np.ndarray | None = None,
    *,
    eps: float | str,
    norm: str = "linf",
    sigma: float | str | None = None,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    device: str | torch.device | None = None,
    seed: int = 0,
    batch_size: int | None = None,
) -> Tensor:
    """Say, for each image, whether it is proved that `model` classifies every allowed image near it
    correctly.

    False says nothing: the bounds may have been too wide. A model that cannot be bounded raises `InputError`,
    which names the call. With `sigma`, the proof is of any model's smoothed classifier, in the norm "l2", and
    is false for an image with a probability of at most 0.1%. The arguments are those of `evaluate`.

    >>> proved = rb.certify(model, images, labels, eps=0.01)
    >>> bool(rb.evaluate(model, images, labels, eps=0.01, attacks="pgd").robust[proved].all())
    True
    """
    request = Request(
        threats=[ThreatModel.parse(eps, norm).smoothed(sigma)], seed=seed, batch_size=batch_size
    )
    request.threats[0].refuse_unless_served(Certify, "rb.certify")
    given = _checked(model, images, labels, mean, std, device, None)
    with opened(given.model, given.images, request.threats[0], given.conditions(request)) as session:
        measured, found = Certify().run(session, job_of(session))
    for warning in measured.warnings:
        if warning.code == Code.NO_BOUNDS:
            raise InputError(warning.message)
        warnings.warn(f"{warning.code}: {warning.message}", stacklevel=2)
    return found["proved"]


def compare_attacks(
    model: nn.Module,
    images: UsersImages,
    labels: Tensor | np.ndarray | None = None,
    *,
    eps: float | str,
    norm: Any = "linf",
    attacks: Sequence[str | Attack] = USUAL_RIVALS,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    device: str | torch.device | None = None,
    stand_in: nn.Module | None = None,
    out: PathLike | None = None,
    label: str | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    see_through: bool = True,
    averaged_passes: int | None = None,
) -> dict[str, dict[str, float | None]]:
    """Count the images that each attack broke, those that only it broke, and its passes for an image.

    The arguments are those of `evaluate`, with one `eps`.

    >>> found = rb.compare_attacks(model, images, labels, eps=0.1, attacks=["fgsm", "pgd:steps=5"])
    >>> found["fgsm"]["Backward passes"]
    1.0
    """
    if isinstance(eps, Mapping) or not (rivals := _as_list(attacks)):
        raise InputError("Compare at least one attack, under one eps and one norm.")
    arguments = Arguments(lone_split="test")
    request = Request(
        threats=_threats(eps, norm, arguments),
        attacks=arguments.names("attacks", rivals),
        counts_passes=True,
        seed=seed,
        batch_size=batch_size,
        see_through=see_through,
        averaged_passes=averaged_passes,
    )
    given = _checked(model, images, labels, mean, std, device, stand_in)
    with given.stored(request, arguments, label or type(model).__name__, out) as stored:
        (table,) = (table for table in stored.report.details if table.name == "attacks")
    return {row.name: {title: value.mean for title, value in row.values.items()} for row in table.rows}


@dataclass(frozen=True)
class _Given:
    model: nn.Module
    images: Images
    device: torch.device
    stand_in: nn.Module | None

    def conditions(self, request: Request) -> Conditions:
        return Conditions.of(request, self.device, self.stand_in)

    @contextmanager
    def stored(
        self, request: Request, arguments: Arguments, label: str, out: Any
    ) -> Iterator["StoredEvaluation"]:
        # Planning and reports take a second to import, and an evaluation in memory needs neither.
        from robustbench_nas.api.stored_evaluation import stored_evaluation

        with opened(self.model, self.images, request.threats[0], self.conditions(request)) as session:
            dataset = Tensors({"test": self.images}, session.classes)
            if request.targets is not None:
                choose_targets(request.targets, self.images.labels, session.classes, session.seed)
        stand_in = None if self.stand_in is None else frozen_copy(self.stand_in)
        under_test = ModelsUnderTest(
            [Checkpoint(frozen_copy(self.model), None, label)], dataset, stand_in=stand_in
        )
        execution = Execution(device=str(self.device), workers=1, threads=torch.get_num_threads())
        with stored_evaluation(
            under_test, request, execution, out, "rb.evaluate(...)", arguments=arguments
        ) as stored:
            if stored.failures:
                raise RuntimeError(" ".join(stored.failures))
            yield stored


def _checked(
    model: nn.Module,
    images: Any,
    labels: Any,
    mean: PerChannel | None,
    std: PerChannel | None,
    device: Any,
    stand_in: nn.Module | None,
) -> _Given:
    for role, module in (("model", model), ("stand-in", model if stand_in is None else stand_in)):
        if not isinstance(module, nn.Module):
            raise InputError(f"The {role} must be a torch.nn.Module, not a {type(module).__name__}.")
    if labels is None and isinstance(images, Tensor | np.ndarray):
        raise InputError("Give the labels after the images, or give a Dataset or DataLoader of both.")
    if labels is not None and isinstance(images, Dataset | DataLoader):
        raise InputError(f"The {type(images).__name__} holds the labels itself. Leave `labels` out.")
    checked = (
        images_from(images, _MOST_STREAMED_BYTES_IN_MEMORY)
        if labels is None
        else checked_images(images, labels)
    )
    if mean is not None or std is not None:
        if normalises(model, image_shape(checked)):
            raise InputError("This model already normalises its input. Leave mean and std out.")
        model = Normalized(model, mean, std)
        stand_in = None if stand_in is None else Normalized(stand_in, mean, std)
    return _Given(model, checked, pick_device(device_of(model) if device is None else device), stand_in)


def _threats(eps: Any, norm: Any, arguments: Arguments) -> list[ThreatModel]:
    if not isinstance(eps, Mapping):
        eps = {norm: eps}
    elif not eps or norm != "linf":
        raise InputError(
            'As a dict, eps names the norms itself, as in {"linf": 0.03, "l2": 0.5}. Leave norm out.'
        )
    return list(map(ThreatModel.parse, eps.values(), arguments.names("threats", eps)))


def _as_list(attacks: Any) -> list[Any]:
    return list(attacks) if isinstance(attacks, Iterable) and not isinstance(attacks, str) else [attacks]


class _KeptImages:
    """Keeps each image's first version that broke the model, or else its latest."""

    @torch.inference_mode(False)  # The attacks, which fill these tensors, run outside the caller's mode.
    def __init__(self, images: Images) -> None:
        self.pixels = torch.empty(len(images), *image_shape(images))
        self._broken = torch.zeros(len(images), dtype=torch.bool)

    def receive(self, rows: Tensor, x_adv: Tensor, broken: Tensor) -> None:
        open_rows = ~self._broken[rows]
        self.pixels[rows[open_rows]] = x_adv[open_rows]
        self._broken[rows] |= broken
