"""Bounds that hold in spite of rounding: intervals forward, and linear functions back (CROWN)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from robustbench_nas.bounds.graph import Graph
from robustbench_nas.bounds.linear_rules import Weighted
from robustbench_nas.bounds.nonlinear_rules import Nonlinear
from robustbench_nas.bounds.rule import Box, Lines, rounding
from robustbench_nas.core.threat import ThreatModel

_DUAL: dict[float | None, float] = {2: 2, 1: torch.inf}
_UNDERFLOW = 1e-30

Narrowing = Callable[["Bounds", Nonlinear, Tensor], Box]
"""It takes the bounds up to an activation's input, the activation, and that input for the clean images."""


@dataclass
class Bounds:
    """For a few images, an interval around every value that the model can compute from an allowed one."""

    graph: Graph
    x: Tensor
    threat: ThreatModel
    most_values: int
    """About how many numbers one tensor of rows may hold."""
    boxes: list[Box]
    lines: list[Lines]
    """One for each rule, with the allowance for rounding in its spread."""

    @classmethod
    def of(
        cls,
        graph: Graph,
        x: Tensor,
        threat: ThreatModel,
        most_values: int,
        narrowing: Narrowing | None = None,
    ) -> "Bounds":
        """`narrowing` gives a tighter box for an activation's input.

        It is asked before any rule has seen that box, so a box never changes once lines rest on it.
        """
        # The evaluator lets an attack go this far.
        threat = threat.with_eps(threat.eps + threat.ball.slack(threat.eps))
        image = outward((x - threat.eps).clamp(0, 1), (x + threat.eps).clamp(0, 1))
        bounds, layers = cls(graph, x, threat, most_values, [image], []), 0
        activations = {rule.inputs[0].node: rule for rule in graph.rules[::-1] if isinstance(rule, Nonlinear)}
        clean = graph.values(x) if narrowing else []
        for node, rule in enumerate(graph.rules, start=1):
            given = [bounds.boxes[value.node] for value in rule.inputs]
            (middle, radius, _), error = rule.interval(*given), rule.error(*given)
            bounds.boxes.append(Box(middle, radius if error is None else radius + error + _UNDERFLOW))
            bounds.lines.append(allowing(rule.lines(*given), error, middle))
            layers += isinstance(rule, Weighted)
            # Over a box, the intervals of the first layer are as tight as any bounds.
            if narrowing and node in activations and layers > (threat.kind.order == torch.inf):
                bounds.boxes[node] = narrowing(bounds, activations[node], clean[node])
        return bounds

    def at(self, images: Tensor | slice) -> "Bounds":
        lines = [Lines(*(None if part is None else part[images] for part in own)) for own in self.lines]
        return Bounds(
            self.graph,
            self.x[images],
            self.threat,
            self.most_values,
            [box.at(images) for box in self.boxes],
            lines,
        )

    def highest(
        self, node: int, rows: Tensor, other_lines: Mapping[int, Lines] | None = None, stop: int = 0
    ) -> Tensor:
        """An upper bound on each of `rows`, of shape (images, rows, *node), times the node's values.

        The rows go back as far as the node `stop`, and meet the intervals there.
        """
        waiting, terms = {node: rows}, [rows.new_zeros(rows.shape[:2])]
        for place in range(node, stop, -1):
            if place not in waiting:
                continue
            rows, rule = waiting.pop(place), self.graph.rules[place - 1]
            offset, spread, slope, sway = (other_lines or {}).get(place, self.lines[place - 1])
            if spread is not None:
                sizes = rows.abs()
                terms += [_dot(sizes, spread), *([] if offset is None else [_careful_dot(rows, offset)])]
            if slope is not None:
                rows = rows * slope[:, None]
                rows = rows if sway is None else rows.addcmul_(sizes, sway[:, None])
            given = [] if rule.is_local else [self.boxes[value.node] for value in rule.inputs]
            for value, part in zip(rule.inputs, rule.back(rows, *given), strict=True):
                waiting[value.node] = waiting[value.node] + part if value.node in waiting else part
        every = torch.stack([*terms, *(self._over(place, rows) for place, rows in waiting.items())])
        return (every.sum(0) + every.abs().sum(0) * rounding(len(every))).nan_to_num(
            torch.inf, torch.inf, torch.inf
        )

    def _over(self, node: int, rows: Tensor) -> Tensor:
        box, sizes, error = self.boxes[node], rows.abs(), rounding(rows[0, 0].numel())
        in_box = _careful_dot(rows, box.middle) + _dot(
            sizes, box.radius * (1 + error) + _careful_rounding(box.middle) * box.size
        )
        if node or self.threat.kind.order == torch.inf:
            return in_box
        reach = (
            self.threat.eps
            * (1 + error)
            * torch.linalg.vector_norm(rows.flatten(2), _DUAL[self.threat.kind.order], 2)
        )
        return in_box.minimum(_dot(rows, self.x) + _dot(sizes, error * self.x) + reach)

    def widest(self) -> int:
        return max(prod(box.middle.shape[1:]) for box in self.boxes)


def allowing(lines: Lines, error: Tensor | None, output: Tensor) -> Lines:
    """`lines` in the output's shape, and wider by `error` and by the rounding of their own long sums."""
    if lines.offset is None and error is None:
        return lines
    spread = sum((part for part in (lines.spread, error) if part is not None), torch.zeros_like(output))
    slip = 0 if lines.offset is None else lines.offset.abs() * _careful_rounding(output)
    wider = lines._replace(spread=(spread + slip) * (1 + rounding(output[0].numel())))
    return Lines(*(None if part is None else part.expand_as(output) for part in wider))


def outward(low: Tensor, high: Tensor) -> Box:
    box = Box.between(low, high)
    return Box(box.middle, box.radius + box.size * rounding(0))


def _dot(rows: Tensor, values: Tensor) -> Tensor:
    return (values.reshape(len(values), 1, -1) @ rows.reshape(*rows.shape[:2], -1).mT)[:, 0]


def _careful_dot(rows: Tensor, values: Tensor) -> Tensor:
    """For terms that cancel. Summed in two rounds, an image's 3,072 values round no worse than 128 do."""
    if values.dim() < 3:
        return _dot(rows, values)
    return (rows * values[:, None]).flatten(2, -2).sum(2).sum(2)


def _careful_rounding(values: Tensor) -> float:
    return rounding(values[0].numel() if values.dim() < 3 else prod(values.shape[1:-1]) + values.shape[-1])
