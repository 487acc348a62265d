"""Per-image losses of logits. Attacks raise them."""

import torch
from torch import Tensor
from torch.nn import functional


def cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    """One loss for each image. `y` holds labels, or class probabilities."""
    return functional.cross_entropy(logits, y, reduction="none")


def log_odds(logits: Tensor, y: Tensor) -> Tensor:
    """The log odds against `y`.

    Cross-entropy is the softplus of this, so their gradients point the same way. This one does not
    round to zero when the model is confident.
    """
    return _wrong(logits, y).logsumexp(1) - _pick(logits, y)


def margin(logits: Tensor, y: Tensor) -> Tensor:
    """How far the best wrong class is ahead of `y`: positive once the model is fooled."""
    return _wrong(logits, y).amax(1) - _pick(logits, y)


def targeted_margin(logits: Tensor, y: Tensor, target: Tensor) -> Tensor:
    return _pick(logits, target) - _pick(logits, y)


def targeted_ratio(logits: Tensor, y: Tensor, target: Tensor) -> Tensor:
    """Croce and Hein's targeted DLR loss. It needs four classes; with fewer it is the margin."""
    lead = targeted_margin(logits, y, target)
    if logits.shape[1] < 4:
        return lead
    top = logits.topk(4).values
    return lead / (top[:, 0] - top[:, 2:].mean(1) + 1e-12)


def rivals(logits: Tensor, y: Tensor) -> Tensor:
    """Each image's wrong classes, likeliest first."""
    order = logits.argsort(dim=1, descending=True, stable=True)
    return order[order != y[:, None]].view(len(y), logits.shape[1] - 1)


def _pick(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None])[:, 0]


def _wrong(logits: Tensor, y: Tensor) -> Tensor:
    return logits.scatter(1, y[:, None], -torch.inf)
