"""Proving images robust, with each bound tried only where the cheaper ones fail."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from robustbench_nas.bounds.graph import Graph
from robustbench_nas.bounds.nonlinear_rules import ReLU
from robustbench_nas.bounds.propagation import Bounds, allowing
from robustbench_nas.bounds.rule import Box, rounding
from robustbench_nas.core.threat import ThreatModel

_MOST_VALUES = {"cpu": 2**19}  # Rows that fit the cache are several times as fast.
_MOST_VALUES_ELSEWHERE, _MOST_KEPT = 2**26, 2**23
_MOST_REFINED = 2048
_LEAST_LEAD = 1e-5  # With this lead, even a last softmax keeps the classes apart.
_SLOPE_STEPS, _SLOPE_RATE = 8, 0.3
_TRIED, _HOPELESS = 8, 30


@dataclass
class Prover:
    graph: Graph
    threat: ThreatModel
    is_hopeless: bool = False
    """Whether the first images' bounds were so wide that the others get no costly ones."""
    _ratios: list[float] = field(default_factory=list)

    @torch.no_grad()
    def proved(self, x: Tensor, y: Tensor, survives: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """For each image, whether all allowed ones are classified as `y`. `survives` is a cheap attack."""
        values = sum(box.middle.numel() for box in self.graph.intervals(Box(x[:1], x[:1])))
        size, proved = max(1, _MOST_KEPT // (4 * values)), torch.zeros_like(y, dtype=torch.bool)
        for part in torch.arange(len(x), device=x.device).split(size):
            proved[part] = self._highest_margins(self._bounds(x[part], 0), y[part]) < -_LEAST_LEAD
        waiting = (~proved).nonzero()[:, 0]
        if len(waiting) and not self.is_hopeless:
            waiting = waiting[survives(x[waiting], y[waiting])]
        while len(waiting) and not self.is_hopeless:
            count = size if len(self._ratios) >= _TRIED else min(size, _TRIED)
            part, waiting = waiting[:count], waiting[count:]
            proved[part] = self._by_linear_bounds(x[part], y[part])
        return proved

    def _bounds(self, x: Tensor, refined: int) -> Bounds:
        return Bounds.of(
            self.graph, x, self.threat, _MOST_VALUES.get(x.device.type, _MOST_VALUES_ELSEWHERE), refined
        )

    def _by_linear_bounds(self, x: Tensor, y: Tensor) -> Tensor:
        margins = self._highest_margins(self._bounds(x, _MOST_REFINED), y, linear=True)
        if len(self._ratios) < _TRIED:
            leads = -self.graph.intervals(Box(x, 0 * x))[-1].middle.topk(2).values.diff()[:, 0]
            self._ratios += (margins / leads).tolist()
            self.is_hopeless = len(self._ratios) >= _TRIED and min(self._ratios) > _HOPELESS
        return margins < -_LEAST_LEAD

    def _highest_margins(self, bounds: Bounds, y: Tensor, linear: bool = False) -> Tensor:
        """For each image, a bound on how far any other class can lead."""
        logits, last = bounds.boxes[-1], len(self.graph.rules)
        rivals = torch.eye(logits.middle.shape[1]).to(logits.middle)
        margins = (
            logits.high - logits.low.gather(1, y[:, None]) + logits.size.amax(1, True) * rounding(0)
        ).nan_to_num(torch.inf, torch.inf, torch.inf)
        margins.scatter_(1, y[:, None], -torch.inf)
        pairs = (margins >= -_LEAST_LEAD).nonzero()
        for images, classes in (
            part.T for part in pairs.split(max(1, bounds.most_values // bounds.widest())) if len(part)
        ):
            rows, part = (rivals[classes] - rivals[y[images]])[:, None], bounds.at(images)
            # Certified training uses this bound, and so often makes it the tightest.
            found = part.highest(last, rows, stop=max(0, last - 1))[:, 0]
            found = found.minimum(part.highest(last, rows)[:, 0]) if linear else found
            if linear and len(still := (found >= -_LEAST_LEAD).nonzero()[:, 0]):
                found[still] = found[still].minimum(_with_tuned_slopes(part.at(still), rows[still]))
            margins[images, classes] = margins[images, classes].minimum(found)
        return margins.amax(1)


def _with_tuned_slopes(bounds: Bounds, rows: Tensor) -> Tensor:
    """A few gradient steps on the lines below the ReLUs (Xu et al. 2021). Every step's bound is right."""
    relus = {place: rule for place, rule in enumerate(bounds.graph.rules, start=1) if isinstance(rule, ReLU)}
    boxes = {place: bounds.boxes[rule.inputs[0].node] for place, rule in relus.items()}
    slopes = {place: (box.middle > 0).to(rows).requires_grad_() for place, box in boxes.items()}
    best = rows.new_full(rows.shape[:1], torch.inf)
    for step in range(_SLOPE_STEPS if relus else 0):
        with torch.enable_grad():
            lines = {
                place: allowing(
                    rule.lines(boxes[place], lower_slope=slopes[place]),
                    rule.error(boxes[place]),
                    slopes[place].detach(),
                )
                for place, rule in relus.items()
            }
            found = bounds.highest(len(bounds.graph.rules), rows, lines)[:, 0]
            gradients = torch.autograd.grad(found.sum(), list(slopes.values()), materialize_grads=True)
        best = best.minimum(found)
        for slope, gradient in zip(slopes.values(), gradients, strict=True):
            slope.sub_(gradient.nan_to_num().sign(), alpha=_SLOPE_RATE * (1 - step / _SLOPE_STEPS)).clamp_(
                0, 1
            )
    return best
