"""Bounds that hold in spite of rounding: intervals forward, and linear functions back (CROWN)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod

import torch
from torch import Tensor

from robustbench_nas.bounds.graph import Graph
from robustbench_nas.bounds.nonlinear_rules import Nonlinear
from robustbench_nas.bounds.patches import Patches
from robustbench_nas.bounds.rule import Box, Lines, rounding
from robustbench_nas.core.norms import NORMS
from robustbench_nas.core.threat import ThreatModel

_DUAL = {"l2": 2, "l1": torch.inf}
_UNDERFLOW = 1e-30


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
    def of(cls, graph: Graph, x: Tensor, threat: ThreatModel, most_values: int, refined: int = 0) -> "Bounds":
        """Before each activation, up to `refined` of an image's loosest intervals get linear bounds."""
        # The evaluator lets an attack go this far.
        threat = threat.with_eps(threat.eps + NORMS[threat.norm].slack(threat.eps))
        image = _outward((x - threat.eps).clamp(0, 1), (x + threat.eps).clamp(0, 1))
        bounds, is_exact = cls(graph, x, threat, most_values, [image], []), threat.norm == "linf"
        done, clean = set[int](), graph.intervals(Box(x, 0 * x)) if refined else []
        for rule in graph.rules:
            if isinstance(rule, Nonlinear):
                # Over a box, the intervals of the first layer are as tight as any bounds.
                if refined and not is_exact and (node := rule.inputs[0].node) not in done:
                    bounds._refine(rule, clean[node].middle, refined)
                    done.add(node)
                is_exact = False
            given = [bounds.boxes[value.node] for value in rule.inputs]
            (middle, radius, _), error = rule.interval(*given), rule.error(*given)
            bounds.boxes.append(Box(middle, radius if error is None else radius + error + _UNDERFLOW))
            bounds.lines.append(allowing(rule.lines(*given), error, middle))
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
        box, sizes, share = self.boxes[node], rows.abs(), rounding(rows[0, 0].numel())
        in_box = _careful_dot(rows, box.middle) + _dot(
            sizes, box.radius * (1 + share) + _careful_rounding(box.middle) * box.size
        )
        if node or self.threat.norm == "linf":
            return in_box
        reach = (
            self.threat.eps
            * (1 + share)
            * torch.linalg.vector_norm(rows.flatten(2), _DUAL[self.threat.norm], 2)
        )
        return in_box.minimum(_dot(rows, self.x) + _dot(sizes, share * self.x) + reach)

    def widest(self) -> int:
        return max(prod(box.middle.shape[1:]) for box in self.boxes)

    def _refine(self, rule: Nonlinear, clean: Tensor, most: int) -> None:
        box = self.boxes[node := rule.inputs[0].node]
        low, high = box.low.contiguous(), box.high.contiguous()
        if patches := Patches.of(self.graph, node, self.x.shape[1:]):
            # Each place becomes a small image of its own.
            counts, window = (rule.looseness(box) > 0).sum(1), patches.windows[0]
            places = counts.nonzero()[counts[counts > 0].argsort()]
            width = max(
                self.boxes[place].middle.shape[1] * seen.side**2 for place, seen in patches.windows.items()
            )
            for part in places.split(max(1, self.most_values // width)) if len(places) else ():
                at = part[:, 0], slice(None), part[:, 1], part[:, 2]
                image = Box(*(window.cut(values, part) for values in self.boxes[0][:2]))
                small = replace(
                    self,
                    graph=patches.graph,
                    x=window.cut(self.x, part),
                    boxes=[image],
                    lines=patches.lines(self.lines[:node], part),
                )
                lows, highs, cleans = (values[at][..., None, None] for values in (low, high, clean))
                ends = small.tightened(rule, lows, highs, cleans, most, width)
                low[at], high[at] = (end.flatten(1) for end in ends)
        else:
            low, high = self.tightened(rule, low, high, clean, most, self.widest())
        self.boxes[node] = _outward(low, high)

    def tightened(
        self, rule: Nonlinear, low: Tensor, high: Tensor, clean: Tensor, most: int, width: int
    ) -> tuple[Tensor, Tensor]:
        """The ends of the rule's inputs. No row on the way back has over `width` values."""
        shape, ends, most_rows = (
            low.shape,
            torch.stack([high, -low], 1).flatten(1),
            max(1, self.most_values // width),
        )
        size = ends.shape[1] // 2
        # The end that faces zero comes first. If it does not reach zero, a ReLU has no need of the other.
        for is_lower in (clean.flatten(1) > 0, clean.flatten(1) <= 0):
            looseness = rule.looseness(Box.between(-ends[:, size:], ends[:, :size]))
            counts = (looseness > 0).sum(1).clamp_max(most).tolist()
            together = max(1, most_rows // max(1, *counts))
            for images in (slice(first, first + together) for first in range(0, len(counts), together)):
                part, loosest = self.at(images), looseness[images].topk(max(counts[images])).indices
                for places in loosest.split(most_rows, 1) if loosest.numel() else ():
                    sides = is_lower[images].gather(1, places)
                    rows = ends.new_zeros(*places.shape, size).scatter_(
                        2, places[..., None], 1 - 2 * sides[..., None].to(ends)
                    )
                    found = part.highest(rule.inputs[0].node, rows.unflatten(2, shape[1:]))
                    ends[images].scatter_reduce_(1, places + size * sides, found, "amin")
        return -ends[:, size:].view(shape), ends[:, :size].view(shape)


def allowing(lines: Lines, error: Tensor | None, output: Tensor) -> Lines:
    """`lines` in the output's shape, and wider by `error` and by the rounding of their own long sums."""
    if lines.offset is None and error is None:
        return lines
    spread = sum((part for part in (lines.spread, error) if part is not None), torch.zeros_like(output))
    slip = 0 if lines.offset is None else lines.offset.abs() * _careful_rounding(output)
    wider = lines._replace(spread=(spread + slip) * (1 + rounding(output[0].numel())))
    return Lines(*(None if part is None else part.expand_as(output) for part in wider))


def _outward(low: Tensor, high: Tensor) -> Box:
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
