"""What a scorer plugin must be, and how any score becomes a strategy's reward."""

import math
import reprlib
from typing import Any, Literal, Protocol

from torch import Tensor, nn

from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.errors import PluginError
from robustbench_nas.core.results import Measures
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.plugins.objects import label

Objective = Literal["clean", "robust", "loss"]


class Scorer(Protocol):
    """Judges a new, untrained network on held-out training images. A higher score is better.

    >>> def few_weights(model, x, y, threat, generator):
    ...     return -sum(weight.numel() for weight in model.parameters())
    >>> keys = {"search.space": "residual", "search.scorer": few_weights, "search.trials": 2}
    >>> found = rb.search(dataset="digits", eps=0.1, strategy="random", set=keys, progress=False)
    """

    def __call__(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> float: ...


def checked_score(score: Any, scorer: str) -> float:
    try:
        # Not float(): a tensor of one element is a fine score, and a text is not.
        value = (score.detach() if isinstance(score, Tensor) else score).__float__()
    except (AttributeError, TypeError, ValueError, RuntimeError, OverflowError):
        value = math.nan
    if not math.isfinite(value):
        raise PluginError(
            f"The scorer {label(scorer)!r} broke its contract: it gave {reprlib.repr(score)}, "
            "not one finite number."
        )
    return value


def squashed(score: float) -> float:
    """A reward from 0 to 1 that keeps the order of scores of any size."""
    return 0.5 + math.atan(math.asinh(score)) / math.pi


def reward_of(measures: Measures, objective: Objective) -> float:
    """A loss becomes the geometric mean of the probabilities that the right classes keep under attack."""
    return math.exp(-measures.loss) if objective == "loss" else getattr(measures, objective)
