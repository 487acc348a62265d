"""The small network that computes one place of a convolutional layer, from the patch that it can see."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from robustbench_nas.bounds.graph import Graph
from robustbench_nas.bounds.linear_rules import Convolution
from robustbench_nas.bounds.rule import Box, Lines, Rule, in_one_batch

_MOST_MATRIX_VALUES = 2**20


class Window(NamedTuple):
    """On either axis, place p of the layer sees the values from `p * jump + first` to `p * jump + last`."""

    jump: int
    first: int
    last: int

    @property
    def side(self) -> int:
        return self.last - self.first + 1

    def cut(self, values: Tensor, places: Tensor) -> Tensor:
        """A patch for each image, row and column in `places`. It is zero outside the image."""
        before, after = (
            -self.first,
            max(0, self.jump * int(places[:, 1:].max()) + self.last + 1 - min(values.shape[2:])),
        )
        padded = functional.pad(values, (before, after, before, after))
        patches = padded.unfold(2, self.side, self.jump).unfold(3, self.side, self.jump)
        return patches[places[:, 0], :, places[:, 1], places[:, 2]].contiguous()


class _OnPatches(Rule):
    is_local = True

    def __init__(self, rule: Rule, own: Window, windows: dict[int, Window]) -> None:
        self.inputs, self._rule, self._matrix = rule.inputs, rule, None
        seen = _seen_through(rule, own)
        self._margins = [
            (seen.first - windows[value.node].first, windows[value.node].last - seen.last) * 2
            for value in rule.inputs
        ]
        if isinstance(rule, Convolution):
            shape = len(rule.weight), own.side, own.side
            size, before = shape[0] * own.side**2, rule.inputs[0].shape[0] * seen.side**2
            if size * max(before, size // 4) <= _MOST_MATRIX_VALUES:
                self._matrix = self._transposed(torch.eye(size).to(rule.weight).view(size, *shape))

    def interval(self, *boxes: Box) -> Box:
        raise NotImplementedError

    def _transposed(self, rows: Tensor) -> Tensor:
        conv = self._rule
        assert isinstance(conv, Convolution)
        weight = conv.weight.flatten().view(conv.weight.shape)
        return functional.conv_transpose2d(
            rows.contiguous(), weight, None, conv.stride, 0, 0, conv.groups, conv.dilation
        )

    def back(self, rows: Tensor, *boxes: Box) -> Sequence[Tensor]:
        if self._matrix is not None:
            parts: Sequence[Tensor] = [torch.tensordot(rows.flatten(2), self._matrix, 1)]
        elif isinstance(self._rule, Convolution):
            parts = [in_one_batch(self._transposed, rows)]
        else:
            parts = self._rule.back(rows) if len(self.inputs) > 1 else [rows]
        return [
            functional.pad(part, margin) if any(margin) else part
            for part, margin in zip(parts, self._margins, strict=True)
        ]


class Patches(NamedTuple):
    graph: Graph
    windows: dict[int, Window]
    """Of the nodes that the layer depends on."""

    @classmethod
    def of(cls, graph: Graph, node: int, image: Sequence[int]) -> "Patches | None":
        """None unless the layer sees only a small part of the image, through calls that keep places."""
        windows = {node: Window(1, 0, 0)}
        for place in range(node, 0, -1):
            if place not in windows:
                continue
            if not (rule := graph.rules[place - 1]).is_local:
                return None
            seen = _seen_through(rule, windows[place])
            for value in rule.inputs:
                other = windows.get(value.node, seen)
                if other.jump != seen.jump or len(value.shape) != 3:
                    return None
                windows[value.node] = Window(
                    seen.jump, min(seen.first, other.first), max(seen.last, other.last)
                )
        if 2 * windows[0].side ** 2 > image[1] * image[2]:
            return None
        rules = [
            _OnPatches(rule, windows[place], windows) if place in windows else rule
            for place, rule in enumerate(graph.rules[:node], start=1)
        ]
        return cls(Graph(rules), windows)

    def lines(self, whole: Sequence[Lines], places: Tensor) -> list[Lines]:
        def cut(place: int, lines: Lines) -> Lines:
            if lines.slope is None and lines.spread is not None:  # What lies outside the image must not pass.
                lines = lines._replace(slope=torch.ones_like(lines.spread))
            return Lines(*(None if part is None else self.windows[place].cut(part, places) for part in lines))

        return [
            cut(place, lines) if place in self.windows else Lines()
            for place, lines in enumerate(whole, start=1)
        ]


def _seen_through(rule: Rule, window: Window) -> Window:
    if not isinstance(rule, Convolution):
        return window
    stride, padding, reach = rule.stride[0], rule.padding[0], rule.dilation[0] * (rule.weight.shape[2] - 1)
    return Window(
        window.jump * stride, window.first * stride - padding, window.last * stride - padding + reach
    )
