"""Remembering the most harmful point that an attack passed through."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from robustbench_nas.attacks.ascent import Loss
from robustbench_nas.attacks.losses import margin
from robustbench_nas.core.per_image import per_image

Criterion = Callable[[Tensor, Tensor], Tensor]
"""From logits and labels to one loss for each image."""

_CLEARLY_FOOLED = 0.01  # No rounding undoes a margin of this size.


def harm(logits: Tensor, y: Tensor) -> Tensor:
    """The margin, except that NaN logits, which are never correct, count as the worst harm."""
    return margin(logits, y).nan_to_num(nan=torch.finfo(logits.dtype).max)


def is_random(model: nn.Module) -> bool:
    """The evaluator finds this out, and marks the model that it hands to attacks."""
    return getattr(model, "is_random", False)


def drops_fooled(model: nn.Module) -> bool:
    """Whether an attack may stop at an image's first success, which the evaluator marks in the same way."""
    return getattr(model, "drops_fooled", False)


def is_hurried(model: nn.Module) -> bool:
    """Whether the attack runs in a user's loop, where a fooled image may do without its last step."""
    return getattr(model, "is_hurried", False)


class BestIterate:
    """For each image, the point of highest score so far."""

    def __init__(self, x: Tensor) -> None:
        self.points = x
        self.scores = x.new_full((len(x),), -torch.inf)

    def offer(self, points: Tensor, scores: Tensor) -> None:
        higher = scores > self.scores
        self.points = torch.where(per_image(higher, points), points, self.points)
        self.scores = torch.where(higher, scores, self.scores)

    def watch(self, model: nn.Module, y: Tensor, criterion: Criterion) -> Loss:
        """A loss to ascend, which offers every point that it sees, scored by its harm.

        A random model's highest score is mostly luck, so with one the latest point is kept.
        """

        def loss(x_adv: Tensor) -> Tensor:
            logits = model(x_adv)
            if is_random(model):
                self.scores = torch.full_like(self.scores, -torch.inf)
            self.offer(x_adv.detach(), harm(logits.detach(), y))
            return criterion(logits, y)

        return loss

    def watch_unfooled(self, model: nn.Module, y: Tensor, criterion: Criterion) -> Loss:
        """Like `watch`, but an image no longer goes through the model once it is fooled.

        That reads values back and changes the batch's size, which is free on a CPU alone.
        """

        def loss(x_adv: Tensor) -> Tensor:
            rows = (self.scores <= _CLEARLY_FOOLED).nonzero()[:, 0]
            losses = 0 * x_adv.flatten(1)[:, 0]
            if not len(rows):
                return losses
            logits = model(x_adv.index_select(0, rows))
            self.offer(x_adv.detach(), self.scores.index_copy(0, rows, harm(logits.detach(), y[rows])))
            is_over = bool((self.scores > _CLEARLY_FOOLED).all())
            return losses if is_over else losses.index_copy(0, rows, criterion(logits, y[rows]))

        return loss


def keep_highest(kept_scores: Tensor, kept: Tensor, rows: Tensor, scores: Tensor, points: Tensor) -> Tensor:
    """Put each row's point of highest score into `kept`, and return the new scores. Rows may repeat."""
    highest = kept_scores.scatter_reduce(0, rows, scores, "amax")
    # The places are floats, because MPS cannot reduce 64-bit integers.
    places = torch.arange(len(rows), device=rows.device).float()
    places = places.masked_fill(scores < highest[rows], len(rows))
    first = places.new_full(highest.shape, len(rows)).scatter_reduce(0, rows, places, "amin").long()
    improved = highest > kept_scores
    kept[improved] = points[first[improved]]
    return highest


def until_fooled(x: Tensor, attempts: int, attempt: Callable[[int, Tensor], BestIterate]) -> Tensor:
    """Call `attempt(index, rows)` again and again, on the rows of `x` that are still classified correctly."""
    x_adv, rows = x.clone(), torch.arange(len(x), device=x.device)
    for index in range(attempts):
        found = attempt(index, rows)
        x_adv[rows] = found.points
        rows = rows[found.scores <= 0]
        if not len(rows):
            break
    return x_adv
