"""Finding a model's logits behind whatever it does to them last: softmax, sigmoid, argmax, rounding.

Nothing here knows those functions. A tensor is the logits if the model's answer follows its largest
entry, whatever values are put in its place.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_nas.evaluation.bpda.sites import Site, SiteMode
from robustbench_nas.models.outputs import as_table, two_classes
from robustbench_nas.runtime.batches import filled

_PLANTED_ROWS = 32
_PLANTED_SCALES = (1.0, 0.3, 1.0, 0.001)
_ROUNDING = 1e-3
# Shrunk logits make the cross-entropy weigh all classes alike. Huge ones make its gradient underflow.
_SHRUNK, _SMALL_SPREAD, _HUGE_SPREAD = 0.25, 1.0, 100.0
_LEAD = 1e-3


class Scores(SiteMode):
    """Keeps each result that has a row of scores for each image. `planted` replaces some of them."""

    def __init__(self, count: int, only: Site | None = None, planted: Tensor | None = None) -> None:
        super().__init__()
        self._count, self._only, self._planted = count, only, planted
        self.found: dict[Site, Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._only and func != self._only[0]:
            return result
        if not (isinstance(result, Tensor) and result.is_floating_point()):
            return result
        if (table := as_table(result, self._count)) is None:
            return result
        site = self.site(func, result)
        if self._only in (None, site):
            if self._planted is not None:
                table = result.copy_(self._planted.view_as(result)).reshape(table.shape)
            with torch.set_grad_enabled(result.requires_grad):
                table = table.float().clone()  # The model may go on in place.
                self.found[site] = two_classes(table, False) if table.shape[1] == 1 else table
        return result


@torch.no_grad()
def find_logits(model: nn.Module, x: Tensor) -> Site | None:
    """Returns where `model` has its logits. None if it returns them, or if they cannot be found."""
    with Scores(len(x)) as scores:
        output = model(x)
    tables: list[tuple[Site | None, Tensor]] = [*scores.found.items(), (None, output)]
    for index, (site, table) in enumerate(scores.found.items()):
        if not is_top(output, table.argmax(1)).all():
            continue
        # A later tensor that is only scaled and shifted serves as well. The output needs no stand-in.
        alike = [item for item in tables[index:] if differs_in_scale_only(table, item[1])]
        usable = [item for item in alike if _is_usable_scale(table, item[1])]
        if alike:
            best, _ = (usable or alike)[-1]
            if best is None or _decides(model, x, site, table):
                return best
    return None


def agreeing(logits: Tensor, output: Tensor) -> Tensor:
    """Returns `logits`, with the class that `output` picks put just ahead. A tie can make them differ."""
    picked = output.argmax(1, keepdim=True) == torch.arange(logits.shape[1], device=logits.device)
    behind = logits.detach().amax(1, keepdim=True) - logits.detach()
    return logits + torch.where(picked & (behind > 0), behind + _LEAD, 0)


def is_top(output: Tensor, classes: Tensor) -> Tensor:
    """Says whether no other class is ahead of each of `classes`."""
    inside = classes < output.shape[1]
    return inside & ~(output.gather(1, (classes * inside)[:, None]) < output).any(1)


def _spread(table: Tensor) -> float:
    return float(table.std(1).mean())


def _is_usable_scale(table: Tensor, scaled: Tensor) -> bool:
    return (
        min(_SMALL_SPREAD, _SHRUNK * _spread(table)) <= _spread(scaled[:, : table.shape[1]]) <= _HUGE_SPREAD
    )


def differs_in_scale_only(table: Tensor, other: Tensor) -> bool:
    """Says whether only the scale differs, but for a shift of each row and further columns of `other`."""
    if other.shape[1] < table.shape[1]:
        return False
    first, second = (part - part.mean(1, keepdim=True) for part in (table, other[:, : table.shape[1]]))
    return bool((first / first.norm() - second / second.norm()).norm() < _ROUNDING)


def _decides(model: nn.Module, x: Tensor, site: Site, table: Tensor) -> bool:
    """Says whether the answer follows made-up values at `site`. Tiny ones lose to any other influence."""
    width = torch.Size(site[1]).numel()
    values = torch.randn(_PLANTED_ROWS, width, generator=torch.Generator().manual_seed(0))
    values *= _spread(table) * torch.tensor(_PLANTED_SCALES).repeat(_PLANTED_ROWS)[:_PLANTED_ROWS, None]
    followed = 0
    for planted in values.to(x.device).split(len(x)):
        with Scores(len(x), site, filled(planted, len(x))) as scores:
            output = model(x)
        if site not in scores.found or not is_top(output, wanted := scores.found[site].argmax(1)).all():
            return False
        followed += int(((output.argmax(1) == wanted) & (output.amin(1) < output.amax(1))).sum())
    return followed >= _PLANTED_ROWS / 4
