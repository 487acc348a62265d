"""The rules of activations and max pooling: a line above and a line below, on each input's interval."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from robustbench_nas.bounds.linear_rules import constant_of
from robustbench_nas.bounds.rule import RULES, Box, Call, Lines, NoRuleError, Rule, rounding, rule_for

_SAMPLES = 9
_KERNEL_ERROR = 4e-6  # What a library's exp, erf and their kin may be off by, as a fraction of 1 + |x| + |y|.


def _between(upper: tuple[Tensor, Tensor], lower: tuple[Tensor, Tensor]) -> Lines:
    """Each line is a slope and an offset."""
    (slope, offset), (low_slope, low_offset) = upper, lower
    return Lines(
        (offset + low_offset) / 2, (offset - low_offset) / 2, (slope + low_slope) / 2, (slope - low_slope) / 2
    )


class Nonlinear(Rule):
    is_local = True

    def looseness(self, box: Box) -> Tensor:
        """For each input, about how much a tighter interval could gain. Nothing, where it is 0."""
        return box.radius

    def back(self, rows: Tensor, *boxes: Box) -> Sequence[Tensor]:
        return [rows]


@rule_for("relu")
class ReLU(Nonlinear):
    def __init__(self, call: Call) -> None:
        self.inputs = [call.value("self")]

    def interval(self, *boxes: Box) -> Box:
        return Box.between(boxes[0].low.relu(), boxes[0].high.relu())

    def looseness(self, box: Box) -> Tensor:
        return (box.radius - box.middle.abs()).relu()

    def lines(self, *boxes: Box, lower_slope: Tensor | None = None) -> Lines:
        """Any lower slope from 0 to 1 is right. By default it is the nearer, as in CROWN."""
        (box,) = boxes
        below, above = (-box.low).relu(), box.high.relu()
        slope = above / (above + below).clamp_min(1e-30)
        chosen = (box.middle > 0).to(slope) if lower_slope is None else lower_slope
        return _between(
            (slope, slope * below), (torch.where((below > 0) & (above > 0), chosen, slope), 0 * slope)
        )

    def error(self, *boxes: Box) -> Tensor:
        return boxes[0].size * rounding(0)


class Curve(Nonlinear):
    """An activation. `turns` are its kinks and extremes; between them `curvature` bounds |f"|."""

    def __init__(
        self, shape: Callable[[dict[str, Any]], tuple[float, Sequence[float | None]]], call: Call
    ) -> None:
        self.inputs, given = [call.value("self")], call.arguments
        if self.inputs[0].shape != call.output.shape[1:]:
            raise NoRuleError(f"{call.name} with a constant that is larger than its input")
        if given.get("threshold", 20) < 20:
            raise NoRuleError("softplus with a threshold below 20")
        if isinstance(exponent := given.get("exponent", 2), Tensor) or exponent != 2:
            raise NoRuleError("a power other than the number 2")
        limits = {key: constant_of(part, call) for key, part in given.items() if isinstance(part, Tensor)}
        self._call = call._replace(arguments=given | limits)
        self._curvature, turns = shape(self._call.arguments)
        self._turns = [turn for turn in turns if turn is not None]

    def _critical(self, box: Box) -> Tensor:
        low, high = box.low, box.high
        return torch.stack([low, high, *(low.clamp_min(turn).minimum(high) for turn in self._turns)])

    def interval(self, *boxes: Box) -> Box:
        values = self._call.on(self._critical(boxes[0]))
        return Box.between(values.amin(0), values.amax(0))

    def lines(self, *boxes: Box) -> Lines:
        """Two lines with the chord's slope. The samples miss at most what the curvature allows."""
        (box,) = boxes
        places = torch.linspace(-1, 1, _SAMPLES).to(box.middle).view(-1, *[1] * box.middle.dim())
        points = torch.cat([self._critical(box), box.middle + places * box.radius])
        values = self._call.on(points)
        slope = ((values[1] - values[0]) / (2 * box.radius).clamp_min(1e-6)).clamp(-4, 4)
        gaps, missed = values - slope * points, self._curvature * (box.radius / (_SAMPLES - 1)) ** 2 / 2
        near, flat = Box.between(gaps.amin(0) - missed, gaps.amax(0) + missed), self.interval(box)
        is_near = near.radius <= flat.radius
        offset, spread = (torch.where(is_near, near[part], flat[part]) for part in (0, 1))  # type: ignore[arg-type]
        return Lines(offset, spread, slope * is_near)

    def error(self, *boxes: Box) -> Tensor:
        return (1 + boxes[0].size + self.interval(*boxes).size) * 3 * _KERNEL_ERROR


CURVES: dict[str, Callable[[dict[str, Any]], tuple[float, Sequence[float | None]]]] = {
    "leaky_relu": lambda _: (0, [0]),
    "abs": lambda _: (0, [0]),
    "hardtanh": lambda given: (0, [given["min_val"], given["max_val"]]),
    "clamp": lambda given: (0, [given["min"], given["max"]]),
    "clamp_min": lambda given: (0, [given["min"]]),
    "clamp_max": lambda given: (0, [given["max"]]),
    "pow": lambda _: (2, [0]),
    "hardsigmoid": lambda _: (0, [-3, 3]),
    "hardswish": lambda _: (0.34, [-3, -1.5, 3]),
    "sigmoid": lambda _: (0.1, []),
    "tanh": lambda _: (0.77, []),
    "softplus": lambda given: (abs(given["beta"]) / 4, []),
    "elu": lambda given: (abs(given["alpha"] * given["scale"]) * given["input_scale"] ** 2, [0]),
    "silu": lambda _: (0.5, [-1.2784645]),
    "gelu": lambda given: (0.8, [-0.7524614 if given["approximate"] == "tanh" else -0.7517915]),
    "mish": lambda _: (0.65, [-1.1924312]),
}
RULES.update({name: partial(Curve, shape) for name, shape in CURVES.items()})


@rule_for("max_pool2d_with_indices", "max_pool2d")
class MaxPool(Nonlinear):
    """It is at least its input with the highest lower bound, and equal to that if no other can pass it."""

    is_local = False

    def __init__(self, call: Call) -> None:
        self.inputs = [call.value("self")]
        if call.output.dim() != 4:
            raise NoRuleError("max pooling of a tensor without channels")
        self._options = self._options_of(call)

    def _options_of(self, call: Call) -> list[Any]:
        return [call.arguments[key] for key in ("kernel_size", "stride", "padding", "dilation", "ceil_mode")]

    def interval(self, *boxes: Box) -> Box:
        return Box.between(
            *(functional.max_pool2d(end, *self._options) for end in (boxes[0].low, boxes[0].high))
        )

    def _leaders(self, box: Box) -> tuple[Tensor, Tensor]:
        return functional.max_pool2d_with_indices(box.low.contiguous(), *self._options)

    def lines(self, *boxes: Box) -> Lines:
        (box,) = boxes
        low, leaders = self._leaders(box)
        high = functional.max_pool2d(box.high, *self._options)
        # An input that leads in one window may be a rival in another, so each window is looked at alone.
        windows = self._windows(box, low.shape[2:])
        highs = functional.pad(box.high.flatten(2), (0, 1), value=-torch.inf)[:, :, windows]
        second = highs.masked_fill(windows == leaders.unsqueeze(2), -torch.inf).amax(2)
        is_sure = (low >= second).to(low)
        return _between((is_sure, (1 - is_sure) * high), (torch.ones_like(low), torch.zeros_like(low)))

    def _windows(self, box: Box, size: Sequence[int]) -> Tensor:
        """The places of each output's inputs, in the shape (window, *size). The padding's is -1."""
        kernel, stride, padding, dilation = ((list(given) * 2)[:2] for given in self._options[:4])
        down, across = (
            torch.arange(kernel[axis])[:, None] * dilation[axis]
            + torch.arange(size[axis]) * (stride or kernel)[axis]
            - padding[axis]
            for axis in (0, 1)
        )
        (height, width), down, across = box.middle.shape[2:], down[:, None, :, None], across[None, :, None]
        inside = (down >= 0) & (down < height) & (across >= 0) & (across < width)
        return torch.where(inside, down * width + across, -1).flatten(0, 1).to(box.middle.device)

    def back(self, rows: Tensor, *boxes: Box) -> Sequence[Tensor]:
        leaders, shape = self._leaders(boxes[0])[1].flatten(2)[:, None], self.inputs[0].shape
        spread = rows.new_zeros(*rows.shape[:3], shape[1] * shape[2])
        return [
            spread.scatter_add(3, leaders.expand(*rows.shape[:3], -1), rows.flatten(3)).unflatten(
                3, shape[1:]
            )
        ]

    def error(self, *boxes: Box) -> Tensor:
        return functional.max_pool2d(boxes[0].size, *self._options) * rounding(max(self._options[0]) ** 2)


@rule_for("adaptive_max_pool2d")
class AdaptiveMaxPool(MaxPool):
    def _options_of(self, call: Call) -> list[Any]:
        kernel, rests = zip(*map(divmod, self.inputs[0].shape[1:], call.output.shape[2:]), strict=True)
        if any(rests):
            raise NoRuleError("adaptive max pooling to a size that does not divide its input's")
        return [kernel, kernel, [0], [1], False]
