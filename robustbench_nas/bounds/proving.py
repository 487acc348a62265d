"""Proving images robust, with each bound tried only where the cheaper ones fail."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from robustbench_nas.bounds.graph import Graph
from robustbench_nas.bounds.narrowing import foreseen, narrowed
from robustbench_nas.bounds.nonlinear_rules import ReLU
from robustbench_nas.bounds.propagation import Bounds, Narrowing, allowing
from robustbench_nas.bounds.rule import rounding
from robustbench_nas.core.threat import ThreatModel

_MOST_VALUES = {"cpu": 2**19}  # Rows that fit the cache are several times as fast.
_MOST_VALUES_ELSEWHERE, _MOST_KEPT = 2**26, 2**23
_LEAST_LEAD = 1e-5  # With this lead, even a last softmax keeps the classes apart.
_SLOPE_STEPS, _SLOPE_RATE = 8, 0.3
_TRIED, _HOPELESS = 8, 10


@dataclass
class Prover:
    """Its methods say for each image whether all allowed ones near it are classified as `y`."""

    graph: Graph
    threat: ThreatModel
    _hopes: list[bool] = field(default_factory=list)
    """For the first images that intervals left open, whether linear bounds were worth a try."""

    @property
    def is_hopeless(self) -> bool:
        """Whether none of those was, so that any further images get intervals alone."""
        return bool(self._hopes) and not any(self._hopes)

    @torch.no_grad()
    def by_intervals(self, x: Tensor, y: Tensor) -> Tensor:
        size = self._part_size(x)
        return torch.cat([_proved(self._bounds(images), labels) for images, labels in _parts(x, y, size)])

    @torch.no_grad()
    def by_linear_bounds(self, x: Tensor, y: Tensor) -> Tensor:
        size, proved = self._part_size(x), torch.zeros_like(y, dtype=torch.bool)
        first = _TRIED - len(self._hopes)
        hopes = self._have_hope(x[:first], y[:first], size)
        self._hopes += hopes
        if any(self._hopes) and not all(self._hopes):
            hopes += self._have_hope(x[first:], y[first:], size)
        hopes += [self._hopes[0]] * (len(x) - len(hopes))
        rows = torch.tensor(hopes, device=x.device).nonzero()[:, 0]
        for part in rows.split(size) if len(rows) else ():
            proved[part] = _proved(self._bounds(x[part], narrowed), y[part], linear=True)
        return proved

    def _part_size(self, x: Tensor) -> int:
        return max(1, _MOST_KEPT // (4 * sum(map(Tensor.numel, self.graph.values(x[:1])))))

    def _bounds(self, x: Tensor, narrowing: Narrowing | None = None) -> Bounds:
        most_values = _MOST_VALUES.get(x.device.type, _MOST_VALUES_ELSEWHERE)
        return Bounds.of(self.graph, x, self.threat, most_values, narrowing)

    def _have_hope(self, x: Tensor, y: Tensor, size: int) -> list[bool]:
        """Whether the linear bounds are foreseen to miss by less than several times the image's lead."""
        return [
            miss < _HOPELESS for images, labels in _parts(x, y, size) for miss in self._misses(images, labels)
        ]

    def _misses(self, x: Tensor, y: Tensor) -> list[float]:
        logits, bounds = self.graph.values(x)[-1], self._bounds(x, foreseen)
        closest = logits.scatter(1, y[:, None], -torch.inf).max(1)
        lead = logits.gather(1, y[:, None])[:, 0] - closest.values
        return (_highest(bounds, _rows(logits, closest.indices, y), linear=True) / lead).tolist()


def _parts(x: Tensor, y: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
    return list(zip(x.split(size), y.split(size), strict=True)) if len(x) else []


def _proved(bounds: Bounds, y: Tensor, linear: bool = False) -> Tensor:
    """Each image's rivals are tried from the closest on, until one cannot be ruled out."""
    logits, most_rows = bounds.boxes[-1], max(1, bounds.most_values // bounds.widest())
    margins = logits.high - logits.low.gather(1, y[:, None]) + logits.size.amax(1, True) * rounding(0)
    margins = margins.nan_to_num(torch.inf, torch.inf, torch.inf).scatter_(1, y[:, None], -torch.inf)
    margins, rivals = margins.sort(1, descending=True)
    pairs = (margins >= -_LEAST_LEAD).T.nonzero()
    proved = torch.ones_like(y, dtype=torch.bool)
    size = min(most_rows, len(y))
    while len(pairs):
        ranks, images = pairs[:size].T
        rows, part = _rows(logits.middle, rivals[images, ranks], y[images]), bounds.at(images)
        found = _highest(part, rows, linear)
        if linear and len(still := (found >= -_LEAST_LEAD).nonzero()[:, 0]):
            found[still] = _with_tuned_slopes(part.at(still), rows[still])
        pairs, size = pairs[size:], most_rows
        if len(failed := images[found >= -_LEAST_LEAD]):
            proved[failed] = False
            pairs = pairs[proved[pairs[:, 1]]]
    return proved


def _rows(logits: Tensor, rivals: Tensor, y: Tensor) -> Tensor:
    """For each pair of classes, the one row that gives the rival's logit less the true one."""
    rows = logits.new_zeros(len(y), logits.shape[1])
    return rows.scatter_(1, rivals[:, None], 1.0).scatter_(1, y[:, None], -1.0)[:, None]


def _highest(bounds: Bounds, rows: Tensor, linear: bool) -> Tensor:
    last = len(bounds.graph.rules)
    # Certified training uses this bound, and so often makes it the tightest.
    found = bounds.highest(last, rows, stop=max(0, last - 1))[:, 0]
    return found.minimum(bounds.highest(last, rows)[:, 0]) if linear else found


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
