"""Soft logits for a model that decides by selecting: a vote of several networks, or of nearest neighbours.

Nothing here knows how the votes are counted. Each entry that can be selected is planted as the only winner,
and the model's answer tells whose it is. A class then scores what its entries do.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from robustbench_nas.evaluation.bpda.selections import selection_in
from robustbench_nas.evaluation.bpda.tail import is_top
from robustbench_nas.models.classifier import batch_size_for
from robustbench_nas.runtime.batches import filled

# Hardly any other dimension has these sizes, so the batch can be told from the voters.
_UNUSUAL_BATCH, _PLANTED_AT_ONCE = 17, 251
_MIDDLE = 4  # Voters share the middle place if they are within about the inverse of this.
_MOST_PASSES = 400
_SOFTNESS = 0.5  # As a fraction of the usual lead of the best class.


class Selections(TorchFunctionMode):
    """Keeps the scores of each selection as (images, voters, entries). `planted` has each image's winner."""

    def __init__(self, count: int, entries: int | None = None, planted: Tensor | None = None) -> None:
        super().__init__()
        self._count, self._entries, self._planted = count, entries, planted
        self.found: list[Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if (selection := selection_in(func, args, kwargs or {}, result)) is None:
            return result
        indices, scores, dim = selection
        axis = next(
            (axis for axis, size in enumerate(scores.shape) if size == self._count and axis != dim), None
        )
        if axis is None or scores.dim() > 3 or self._entries not in (None, scores.shape[dim]):
            return result
        with torch.set_grad_enabled(scores.requires_grad):
            table = scores.movedim((axis, dim), (0, -1))
            self.found.append(table.reshape(self._count, -1, table.shape[-1]).float().clone())
        if self._planted is not None:
            whole = indices if indices.dim() == scores.dim() else indices.unsqueeze(dim)
            whole.movedim(axis, -1).copy_(self._planted)
        return result


@dataclass(frozen=True)
class Ballot:
    class_of: Tensor
    """For each entry."""
    classes: int
    temperature: float
    voters: tuple[int, ...] = ()
    """How many each selection has."""

    def logits(self, tables: Sequence[Tensor]) -> Tensor:
        """Scores each class by what the middle voters give it, since it wins when most are for it."""
        scores = torch.cat(list(tables), 1) / self.temperature
        owners, shape = self.class_of.to(scores.device).expand_as(scores), (*scores.shape[:2], self.classes)
        # A class without entries stays just behind all others.
        tops = (
            (scores.detach().amin(2, keepdim=True) - 1)
            .expand(shape)
            .scatter_reduce(2, owners, scores.detach(), "amax")
        )
        sums = scores.new_zeros(shape).scatter_add(2, owners, (scores - tops.gather(2, owners)).exp())
        logits = tops + (sums + (sums == 0)).log()
        if logits.shape[1] == 1:
            return logits[:, 0]
        best = logits.topk(2)
        leads = logits - torch.where(
            best.indices[..., :1] == torch.arange(self.classes, device=logits.device),
            best.values[..., 1:],
            best.values[..., :1],
        )
        middle = leads.detach().median(1, keepdim=True).values
        return ((-(leads.detach() - middle).abs() * _MIDDLE).softmax(1) * leads).sum(1)


@torch.no_grad()
def find_ballot(model: nn.Module, x: Tensor) -> Ballot | None:
    """Finds the vote that the model takes. Returns None unless its last selections decide its answer."""
    size = batch_size_for(model, _UNUSUAL_BATCH)
    x = filled(x, size)
    with Selections(size) as seen:
        output = model(x)
    for entries in dict.fromkeys(table.shape[2] for table in reversed(seen.found)):
        wide = batch_size_for(model, size if entries <= 8 * size else _PLANTED_AT_ONCE)
        if (
            entries < 2
            or entries > _MOST_PASSES * _PLANTED_AT_ONCE
            or (class_of := _classes_of(model, filled(x, wide), entries)) is None
        ):
            continue
        tables = [table for table in seen.found if table.shape[2] == entries]
        best = Ballot(class_of, output.shape[1], 1e-3 * float(tables[0].std()) + 1e-12).logits(tables).topk(2)
        if is_top(output, best.indices[:, 0]).float().mean() >= 0.5:
            lead = float(-best.values.diff().median()) * 1e-3 * float(tables[0].std())
            return Ballot(
                class_of,
                output.shape[1],
                max(_SOFTNESS * lead, 1e-9),
                tuple(table.shape[1] for table in tables),
            )
    return None


def _classes_of(model: nn.Module, x: Tensor, entries: int) -> Tensor | None:
    """Finds each entry's class, or None if the answer follows the image and not the planted winner."""

    def answers(images: Tensor, winners: Tensor) -> Tensor:
        with Selections(len(x), entries, filled(winners, len(x))):
            return model(images).argmax(1)[: len(winners)]

    parts = torch.arange(entries, device=x.device).split(len(x))
    first = answers(x, parts[0])
    if not torch.equal(first, answers(1 - x.roll(1, 0), parts[0])):
        return None
    class_of = torch.cat([first, *(answers(x, part) for part in parts[1:])])
    return class_of if len(class_of.unique()) > 1 else None
