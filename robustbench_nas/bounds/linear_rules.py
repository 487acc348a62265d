"""The rules of linear calls: layers with weights, scales and sums, and calls that only move values."""

from collections.abc import Sequence
from math import isfinite
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from robustbench_nas.bounds.rule import (
    Box,
    Call,
    Lines,
    NoRuleError,
    Rule,
    Value,
    in_one_batch,
    rounding,
    rule_for,
)


class Weighted(Rule):
    weight: Tensor
    """Its first dimension is that of the outputs."""
    bias: Tensor | None

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        raise NotImplementedError

    def interval(self, *boxes: Box) -> Box:
        ((middle, radius, ball),) = boxes
        radius = self.apply(radius, self.weight.abs())
        if ball is not None:
            radius = radius.minimum(self._by_output(ball * self.weight.flatten(1).norm(dim=1)))
        return Box(self.apply(middle, self.weight, self.bias), radius)

    def lines(self, *boxes: Box) -> Lines:
        return Lines(None if self.bias is None else self._by_output(self.bias))

    def error(self, *boxes: Box) -> Tensor:
        size = self.apply(boxes[0].size, self.weight.abs(), None if self.bias is None else self.bias.abs())
        # The model sums over the inputs. We sum over those again for an interval, or else over the outputs.
        inputs, outputs = self.weight[0].numel(), self.weight[:, 0].numel()
        return size * rounding(inputs + max(inputs, outputs))

    def _by_output(self, values: Tensor) -> Tensor:
        return values.view(-1, *[1] * (self.weight.dim() - 2))


@rule_for("addmm", "mm", "bmm", "linear")
class Dense(Weighted):
    """A linear layer on the last dimension."""

    def __init__(self, call: Call) -> None:
        given = call.arguments
        self.inputs = [call.value({"addmm": "mat1", "linear": "input"}.get(call.name, "self"))]
        matrix = given["weight" if call.name == "linear" else "mat2"].to_dense()
        matrix = _shared(matrix) if matrix.dim() == 3 else torch.atleast_2d(matrix)
        self.weight = matrix if call.name == "linear" else matrix.t()
        self.bias = given.get("self" if call.name == "addmm" else "bias")
        if given.get("alpha", 1) != 1 or given.get("beta", 1) != 1:
            raise NoRuleError(f"{call.name} with a scale")
        before, after = self.inputs[0].shape, call.output.shape[1:]
        if before[:-1] != after[:-1] or (*after[-1:], *before[-1:]) != self.weight.shape:
            raise NoRuleError("a product of matrices across the batch")
        if self.bias is not None and self.bias.dim() > 1:
            self.bias = _shared(self.bias.flatten(0, -2))

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return functional.linear(x, weight, bias)

    def back(self, rows: Tensor, *boxes: Box) -> Sequence[Tensor]:
        return [rows @ self.weight]


@rule_for("convolution", "_convolution")
class Convolution(Weighted):
    def __init__(self, call: Call) -> None:
        given = call.arguments
        self.inputs, self.weight, self.bias = [call.value("input")], given["weight"], given["bias"]
        if given["transposed"] or self.weight.dim() != 4:
            raise NoRuleError("a convolution that is transposed, or not two-dimensional")
        self.stride, self.padding, self.dilation = (
            (tuple(given[name]) * 2)[:2] for name in ("stride", "padding", "dilation")
        )
        self.groups = given["groups"]
        self.is_local = all(
            down == across
            for down, across in (self.stride, self.padding, self.dilation, self.weight.shape[2:])
        )

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return functional.conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)

    def back(self, rows: Tensor, *boxes: Box) -> Sequence[Tensor]:
        return [in_one_batch(self._transposed, rows)]

    def _transposed(self, rows: Tensor) -> Tensor:
        # In the default layout, which has none of the faults that ops/strided.py tells of.
        weight, rows = self.weight.flatten().view(self.weight.shape), rows.contiguous()
        (channels, *size), kernel = self.inputs[0].shape, weight.shape[2:]
        stride, padding, dilation, groups = self.stride, self.padding, self.dilation, self.groups
        if channels <= 4 and groups == 1:  # There a CPU's kernel takes twice as long.
            return functional.fold(
                weight.flatten(1).T @ rows.flatten(2), tuple(size), kernel, dilation, padding, stride
            )
        unread = [
            (n + 2 * p - d * (k - 1) - 1) % s
            for n, p, d, k, s in zip(size, padding, dilation, kernel, stride, strict=True)
        ]
        return functional.conv_transpose2d(rows, weight, None, stride, padding, unread, groups, dilation)


class _Scaled(Rule):
    """(x - centre) * factor + shift, with constants."""

    is_local = True
    centre: Tensor | float = 0.0
    factor: Tensor
    shift: Tensor | float = 0.0

    def interval(self, *boxes: Box) -> Box:
        ((middle, radius, ball),) = boxes
        stretch = self.factor.abs()
        moved = (middle - self.centre) * self.factor + self.shift
        return Box(moved, radius * stretch, None if ball is None else ball * stretch.max())

    def lines(self, *boxes: Box) -> Lines:
        return Lines(self.shift - self.centre * self.factor, slope=self.factor)

    def back(self, rows: Tensor, *boxes: Box) -> Sequence[Tensor]:
        return [rows]

    def error(self, *boxes: Box) -> Tensor:
        centre, shift = (torch.as_tensor(part).abs() for part in (self.centre, self.shift))
        return ((boxes[0].size + centre) * self.factor.abs() + shift) * rounding(8)


class Arithmetic(_Scaled):
    def __init__(self, value: Value, call: Call, factor: Any, shift: Any = 0.0) -> None:
        if value.shape != call.output.shape[1:]:
            raise NoRuleError(f"{call.name} with a constant that is larger than its input")
        self.inputs = [value]
        self.factor, self.shift = constant_of(factor, call), constant_of(shift, call)


def constant_of(given: Any, call: Call) -> Tensor:
    """The constant for one image. It must be the same for all."""
    if not isinstance(given, Tensor):
        return call.output.new_full((), given)
    return (given if given.dim() < call.output.dim() else _shared(given)).to(call.output)


def _shared(rows: Tensor) -> Tensor:
    """The first of `rows`, which must all be equal."""
    if len(rows) > 1 and rows.stride(0) and not torch.equal(rows, rows[:1].expand_as(rows)):
        raise NoRuleError("a constant that differs from image to image")
    return rows[0]


@rule_for("mul", "div", "neg")
def _product(call: Call) -> Rule:
    first, second = call.arguments["self"], call.arguments.get("other", -1)
    if call.arguments.get("rounding_mode"):
        raise NoRuleError("a division that rounds")
    if call.name == "div":
        return Arithmetic(call.value("self"), call, 1 / constant_of(second, call))
    if isinstance(first, Value) and isinstance(second, Value):
        return Product(first, second)
    is_first = isinstance(first, Value)
    return Arithmetic(call.value("self" if is_first else "other"), call, second if is_first else first)


class Product(Rule):
    """Of two tensors that both vary, as in squeeze-and-excitation. It is expanded around their middles."""

    def __init__(self, first: Value, second: Value) -> None:
        if len(first.shape) != len(second.shape):
            raise NoRuleError("a product across the batch")
        self.inputs = [first, second]

    def interval(self, *boxes: Box) -> Box:
        first, second = boxes
        return Box(
            first.middle * second.middle, first.middle.abs() * second.radius + first.radius * second.size
        )

    def lines(self, *boxes: Box) -> Lines:
        first, second = boxes
        return Lines(-first.middle * second.middle, first.radius * second.radius)

    def back(self, rows: Tensor, *boxes: Box) -> Sequence[Tensor]:
        pairs = zip(self.inputs, reversed(boxes), strict=True)
        return [
            (rows * other.middle[:, None]).sum_to_size(*rows.shape[:2], *own.shape) for own, other in pairs
        ]

    def error(self, *boxes: Box) -> Tensor:
        size = boxes[0].size * boxes[1].size
        return size * 2 * rounding(size.numel() // min(box.middle.numel() for box in boxes))


@rule_for("add", "sub", "rsub")
def _sum(call: Call) -> Rule:
    terms, alpha = [call.arguments["self"], call.arguments["other"]], call.arguments["alpha"]
    signs = {"add": [1, alpha], "sub": [1, -alpha], "rsub": [-alpha, 1]}[call.name]
    if all(isinstance(term, Value) for term in terms):
        return Sum(terms, signs, call)
    place = int(isinstance(terms[1], Value))
    return Arithmetic(terms[place], call, signs[place], signs[1 - place] * terms[1 - place])


class Sum(Rule):
    def __init__(self, terms: Sequence[Value], signs: Sequence[float], call: Call) -> None:
        if any(len(term.shape) + 1 != call.output.dim() for term in terms):
            raise NoRuleError("a sum across the batch")
        self.inputs, self._signs = terms, signs
        self.is_local = terms[0].shape == terms[1].shape

    def interval(self, *boxes: Box) -> Box:
        (first, second), (one, other) = boxes, self._signs
        return Box(
            torch.add(_times(first.middle, one), second.middle, alpha=other),
            torch.add(_times(first.radius, abs(one)), second.radius, alpha=abs(other)),
        )

    def back(self, rows: Tensor, *boxes: Box) -> Sequence[Tensor]:
        parts = [_times(rows, sign) for sign in self._signs]
        if self.is_local:
            return parts
        return [
            part.sum_to_size(*rows.shape[:2], *own.shape)
            for part, own in zip(parts, self.inputs, strict=True)
        ]

    def error(self, *boxes: Box) -> Tensor:
        size = abs(self._signs[0]) * boxes[0].size + abs(self._signs[1]) * boxes[1].size
        return size * rounding(size.numel() // min(box.middle.numel() for box in boxes))


def _times(values: Tensor, factor: float) -> Tensor:
    return values if factor == 1 else values * factor


@rule_for(
    "native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "_native_batch_norm_legit_no_training"
)
class BatchNorm(_Scaled):
    """In a training, its statistics are those of the intervals' middles."""

    def __init__(self, call: Call) -> None:
        given, self.inputs = call.arguments, [call.value("input")]
        self._state = [given[name] for name in ("running_mean", "running_var", "weight", "bias")]
        self._eps, self._shape = (
            given["eps" if "eps" in given else "epsilon"],
            (-1, *[1] * (call.output.dim() - 2)),
        )
        self.is_training = given.get("training", False)
        self._momentum = given["momentum" if "momentum" in given else "exponential_average_factor"]
        if not self.is_training:
            mean, variance, _, bias = self._state
            self.centre, self.factor = mean.view(self._shape), self._factor((variance + self._eps).rsqrt())
            self.shift = 0.0 if bias is None else bias.view(self._shape)

    def _factor(self, inverse: Tensor) -> Tensor:
        return (inverse if self._state[2] is None else inverse * self._state[2]).view(self._shape)

    def interval(self, *boxes: Box) -> Box:
        middle, radius, _ = boxes[0]
        if not self.is_training:
            return Box(*(part.to(middle.dtype) for part in super().interval(*boxes)[:2]))
        over = [0, *range(2, middle.dim())]
        # The mean square is quicker than `var`, above all in the backward pass.
        deviations = middle - middle.detach().mean(over, keepdim=True)
        factor = self._factor((deviations.square().mean(over).float() + self._eps).rsqrt())
        mean, variance, weight, bias = self._state
        normalised = functional.batch_norm(
            middle, mean, variance, weight, bias, True, self._momentum, self._eps
        )
        return Box(normalised, radius * factor.abs().to(radius.dtype))


@rule_for("view", "_unsafe_view", "squeeze", "unsqueeze", "clone", "detach", "alias", "_to_copy")
class Reshape(Rule):
    def __init__(self, call: Call) -> None:
        self.inputs, self._shape, self._dtype = [call.value("self")], call.output.shape[1:], call.output.dtype
        self.is_local = self._shape == self.inputs[0].shape
        if not self._dtype.is_floating_point:
            raise NoRuleError(f"a cast to {self._dtype}")

    def interval(self, *boxes: Box) -> Box:
        middle, radius, ball = boxes[0]
        return Box(
            middle.reshape(-1, *self._shape).to(self._dtype),
            radius.reshape(-1, *self._shape).to(self._dtype),
            ball,
        )

    def back(self, rows: Tensor, *boxes: Box) -> Sequence[Tensor]:
        return [rows.reshape(*rows.shape[:2], *self.inputs[0].shape)]


@rule_for("permute", "transpose", "slice", "select", "flip", "expand", "repeat", "upsample_nearest2d")
@rule_for("mean", "sum", "avg_pool2d", "_adaptive_avg_pool2d", "reflection_pad2d", "replication_pad2d")
class Positive(Rule):
    """A linear call whose weights are all at least 0. Autograd knows its transpose."""

    def __init__(self, call: Call) -> None:
        self.inputs, self._call, given = [call.value("self")], call, call.arguments
        rank = len(self.inputs[0].shape) + 1
        if call.name == "expand":
            touched = [] if len(given["size"]) == rank else [0]
            self._call = call._replace(arguments=given | {"size": [-1, *given["size"][1:]]})
        elif call.name == "repeat":
            touched = [] if len(given["repeats"]) == rank and given["repeats"][0] == 1 else [0]
        elif call.name == "permute":
            touched = [] if given["dims"][0] % rank == 0 else [0]
        else:
            named = [given[name] for name in ("dim", "dims", "dim0", "dim1") if name in given]
            touched = [axis for axes in named for axis in (axes if isinstance(axes, list) else [axes])]
        if any(not axis or axis % rank == 0 for axis in touched) or any(given.get("pad", ())[2 * rank - 2 :]):
            raise NoRuleError(f"{call.name} across the batch")
        if (given.get("divisor_override") or 1) < 0:
            raise NoRuleError(f"{call.name} with a negative divisor")

    def interval(self, *boxes: Box) -> Box:
        return Box(*(self._apply(part) for part in boxes[0][:2]))

    def _apply(self, x: Tensor) -> Tensor:
        return self._call.on(x.contiguous() if "padding" in self._call.arguments else x)

    def back(self, rows: Tensor, *boxes: Box) -> Sequence[Tensor]:
        def transposed(flat: Tensor) -> Tensor:
            with torch.enable_grad():
                x = flat.new_zeros(len(flat), *self.inputs[0].shape, requires_grad=True)
                return torch.autograd.grad(self._apply(x), x, flat, create_graph=flat.requires_grad)[0]

        return [in_one_batch(transposed, rows)]

    def error(self, *boxes: Box) -> Tensor:
        size = self._apply(boxes[0].size)
        ratio = max(size.numel() / boxes[0].middle.numel(), boxes[0].middle.numel() / size.numel())
        window = max(self._call.arguments.get("kernel_size", [1])) ** 2
        return size * rounding(int(8 * ratio) + 2 * window)


@rule_for("constant_pad_nd")
class Padding(Positive):
    """A padding with zeros, plus a constant that is zero wherever the input is."""

    def __init__(self, call: Call) -> None:
        super().__init__(call._replace(arguments=call.arguments | {"value": 0}))
        if not isfinite(value := call.arguments["value"]):
            raise NoRuleError(f"a padding with {value}")
        self._frame = call.on(call.output.new_zeros(1, *self.inputs[0].shape)) if value else None

    def interval(self, *boxes: Box) -> Box:
        middle, radius, _ = super().interval(*boxes)
        return Box(middle if self._frame is None else middle + self._frame, radius)

    def lines(self, *boxes: Box) -> Lines:
        return Lines(self._frame)


@rule_for("cat", "stack")
class Concatenation(Rule):
    def __init__(self, call: Call) -> None:
        self._dim, self._is_stack = call.arguments["dim"] % call.output.dim(), call.name == "stack"
        if self._dim == 0:
            raise NoRuleError("a concatenation across the batch")
        given = [part for part in call.arguments["tensors"] if isinstance(part, Value) or part.numel()]
        self._parts = [part if isinstance(part, Value) else _shared(part).to(call.output) for part in given]
        self.inputs = [part for part in self._parts if isinstance(part, Value)]

    def _joined(self, varying: Sequence[Tensor], constants: float) -> Tensor:
        rest, count = iter(varying), len(varying[0])
        parts = [
            next(rest) if isinstance(part, Value) else (constants * part).expand(count, *part.shape)
            for part in self._parts
        ]
        return (torch.stack if self._is_stack else torch.cat)(parts, self._dim)

    def interval(self, *boxes: Box) -> Box:
        return Box(
            self._joined([box.middle for box in boxes], 1), self._joined([box.radius for box in boxes], 0)
        )

    def lines(self, *boxes: Box) -> Lines:
        has_constants = len(self.inputs) < len(self._parts)
        return Lines(
            self._joined([torch.zeros_like(box.middle) for box in boxes], 1) if has_constants else None
        )

    def back(self, rows: Tensor, *boxes: Box) -> Sequence[Tensor]:
        if self._is_stack:
            pieces = rows.unbind(self._dim + 1)
        else:
            pieces = rows.split([part.shape[self._dim - 1] for part in self._parts], self._dim + 1)
        return [piece for piece, part in zip(pieces, self._parts, strict=True) if isinstance(part, Value)]
