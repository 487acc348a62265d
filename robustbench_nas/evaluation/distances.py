"""`rb.distances`: each image's smallest adversarial perturbation, checked on the model."""

import warnings
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from robustbench_nas.attacks.nearest.search import PASSES, nearest_points
from robustbench_nas.attacks.protocol import Pool
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.caveats import Code
from robustbench_nas.core.norms import NORMS
from robustbench_nas.core.results import Caveat
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import derive_seed
from robustbench_nas.data.images import Images
from robustbench_nas.evaluation.arguments import Statistic, UsersImages, checked_arguments
from robustbench_nas.evaluation.batching import image_shape
from robustbench_nas.evaluation.inspection import inspect_in
from robustbench_nas.evaluation.pools import Columns, Part, Progress, Saver, by_pool
from robustbench_nas.evaluation.session import Conditions, Session, opened
from robustbench_nas.evaluation.subject import Subject

_USUAL_CHANGE = {"linf": 0.03, "l2": 0.02, "l1": 0.005}  # Of each pixel, on average.
# A point on the very boundary may fall back by rounding, or by a random model's luck.
_STRETCHES = (1.0002, 1.002, 1.02, 1.1, 1.25, 1.5, 2.0)


def distances(
    model: nn.Module,
    images: UsersImages,
    labels: Tensor | np.ndarray | None = None,
    *,
    norm: str = "linf",
    seed: int = 0,
    mean: Statistic = None,
    std: Statistic = None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    see_through: bool = True,
    stand_in: nn.Module | None = None,
    averaged_passes: int | None = None,
) -> Tensor:
    """For each image, the size of the smallest perturbation found that makes `model` misclassify it.

    It is 0 for an image that is wrong already, and infinite if none was found. Each perturbation was
    checked on the model, so unless that is random the true distance is no larger. Doubts come as Python
    warnings. The other arguments are those of `evaluate`.

    >>> found = rb.distances(model, images, labels, norm="l2")
    >>> accuracy_by_eps = {eps: (found > eps).float().mean() for eps in (0.1, 0.2, 0.5)}
    """
    ThreatModel.parse(0, norm)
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
    found, caveats = measure_distances(model, checked, norm, conditions)
    for caveat in caveats:
        warnings.warn(f"{caveat.code}: {caveat.message}", stacklevel=2)
    return found


def measure_distances(
    model: nn.Module,
    images: Images,
    norm: str,
    conditions: Conditions,
    progress: Progress = lambda _: None,
    saver: Saver | None = None,
) -> tuple[Tensor, list[Caveat]]:
    threat = ThreatModel.parse(0, norm)
    usual = threat.size(torch.full((1, *image_shape(images)), _USUAL_CHANGE[threat.norm]))
    with opened(model, images, threat.with_eps(float(usual)), conditions) as session:
        target, caveats = session.target_for(_Search)
        found = by_pool(session, partial(_in_pool, session, target), progress, saver)["distance"]
        caveats += inspect_in(session, screen_first=True).warnings
    if unbroken := int(found.isinf().sum()):
        message = f"No perturbation of any size was found for {unbroken} of the {len(found)} images."
        caveats.append(Code.NO_DISTANCE(message))
    return found, caveats


class _Search:
    passes = PASSES


def _in_pool(session: Session, target: Subject, part: Part, batch_size: int) -> Columns:
    rows = part.clean.correct.cpu().nonzero()[:, 0]
    found = torch.zeros(len(part.rows)).index_fill(0, rows, torch.inf)
    if not len(rows):
        return {"distance": found}
    x, y = (values[rows.to(session.device)] for values in (part.x, part.y))
    generator = ImageGenerator(derive_seed(session.seed, "distances"), part.rows[rows].to(x.device))
    points, waiting = nearest_points(Pool(target, x, y, session.threat, generator, batch_size, part.progress))
    sizes, rounding = x.new_full((len(x),), torch.inf), NORMS[session.threat.norm].slack(0) / 10
    for stretch in _STRETCHES:
        if not waiting.any():
            break
        tried = (x + stretch * (points - x)).clamp(0, 1)[waiting]
        correct = session.subject.judge(tried, y[waiting], batch_size).correct
        sizes[waiting] = (session.threat.size(tried - x[waiting]) + rounding).masked_fill(correct, torch.inf)
        waiting = waiting & sizes.isinf()
    return {"distance": found.index_copy(0, rows, sizes.cpu())}
