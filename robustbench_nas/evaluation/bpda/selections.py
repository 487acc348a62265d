"""Passing gradients through the hard selections inside a model: comparisons, top-k and argmax.

Every value stays as it is. Only the gradient is that of a soft version of the selection.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_SOFTNESS = 0.1  # As a fraction of the deviation of what is compared.
_LEAST_JUMP = 0.1  # As a fraction of the usual gap between the two sides.
_SIGNS = {
    "gt": 1,
    "ge": 1,
    "greater": 1,
    "greater_equal": 1,
    "lt": -1,
    "le": -1,
    "less": -1,
    "less_equal": -1,
}
_CASTS = ("float", "to", "type", "type_as", "half", "double")


class Selection(NamedTuple):
    indices: Tensor
    scores: Tensor
    """The highest were selected."""
    dim: int


def name_of(function: Any) -> str:
    return getattr(function, "__name__", "").strip("_")


def selection_in(function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Selection | None:
    """Describes the call, if it gave the indices of the highest or lowest entries along one dimension."""
    name, source = name_of(function), args[0] if args else None
    if not (isinstance(source, Tensor) and source.is_floating_point()):
        return None
    given = dict(
        zip(("k", "dim", "largest") if name == "topk" else ("dim", "descending"), args[1:], strict=False)
    )
    given |= kwargs
    dim = given.get("dim", given.get("axis"))
    if name in ("argmax", "argmin", "max", "min") and isinstance(dim, int):
        is_highest = name.endswith("max")
    elif name in ("topk", "sort", "argsort"):
        is_highest = given.get("largest", True) if name == "topk" else given.get("descending", False)
    else:
        return None
    indices = result if isinstance(result, Tensor) else result[1]
    return Selection(indices, source if is_highest else -source, (-1 if dim is None else dim) % source.dim())


class Softened(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        # Each entry keeps its tensor, so that no other can get that id.
        self._masks: dict[int, tuple[Tensor, Tensor]] = {}
        self._selections: dict[int, Selection] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        result = func(*args, **kwargs)
        if name in _SIGNS and len(args) == 2 and any(getattr(side, "requires_grad", False) for side in args):
            self._masks[id(result)] = result, _step(_SIGNS[name] * (args[0] - args[1]))
        elif (selection := selection_in(func, args, kwargs, result)) and selection.scores.requires_grad:
            self._selections[id(selection.indices)] = selection
        elif name in ("invert", "logical_not") and id(args[0]) in self._masks:
            self._masks[id(result)] = result, 1 - self._masks[id(args[0])][1]
        elif isinstance(result, Tensor) and (soft := self._soft(name, args, result)) is not None:
            if not result.is_floating_point():
                self._masks[id(result)] = result, soft
            elif result is args[0]:
                result += soft - soft.detach()
            else:
                return result + (soft - soft.detach())
        return result

    def _soft(self, name: str, args: Any, result: Tensor) -> Tensor | None:
        """Returns a tensor whose gradient is what the selection adds to that of `result`."""
        for place, arg in enumerate(args):
            if id(arg) in self._masks:
                jump = _jump(name, [*args[:place], *args[place + 1 :]], is_first=place == 0)
                return None if jump is None else self.across(self._masks[id(arg)][1], _fixed(jump))
            if id(arg) in self._selections:
                return self._selected(name, args, result, self._selections[id(arg)])
        return None

    def across(self, step: Tensor, jump: Tensor | float) -> Tensor:
        """Returns the soft part of a result that changes by `jump` where `step` goes from 0 to 1."""
        return step * jump

    def _selected(self, name: str, args: Any, result: Tensor, selection: Selection) -> Tensor | None:
        indices, scores, dim = selection
        if (
            name == "scatter"
            and len(args) == 4
            and result.shape == scores.shape
            and indices.dim() == scores.dim()
        ):
            least = scores.gather(dim, indices).amin(dim, keepdim=True).detach()
            is_values = isinstance(args[3], Tensor) and args[3].requires_grad
            return self.across(_step(scores - least), scores.detach() if is_values else 1)
        if indices.dim() != scores.dim() - 1:
            return None
        fractions = (scores / (_SOFTNESS * _deviation(scores))).softmax(dim).movedim(dim, -1)
        if name == "one_hot":
            return functional.pad(self.across(fractions, 1), (0, result.shape[-1] - fractions.shape[-1]))
        table = args[0] if name == "getitem" else args[1] if name == "embedding" else None
        if isinstance(table, Tensor) and table.is_floating_point() and len(table) == fractions.shape[-1]:
            return torch.tensordot(self.across(fractions, 1), _fixed(table).to(fractions), 1)
        return None


class JumpFinder(Softened):
    """Notes whether any selection makes a value jump. That of a hand-written ReLU does not."""

    found = False

    def across(self, step: Tensor, jump: Tensor | float) -> Tensor:
        distance, size = (
            part.flatten().abs()
            for part in torch.broadcast_tensors(step.detach() - 0.5, jump + 0 * step.detach())
        )
        nearest = distance.topk(1 + len(distance) // 100, largest=False).indices
        self.found |= bool(size[nearest].mean() > _LEAST_JUMP * size.mean())
        return super().across(step, jump)


def _jump(name: str, others: list[Any], *, is_first: bool) -> Any:
    """Returns what a call on a mask and `others` gives where the mask is set, less its result elsewhere."""
    if name in _CASTS and is_first:
        return 1
    if name in ("mul", "rmul") and len(others) == 1:
        return others[0]
    if name in ("where", "masked_fill") and len(others) == 2:
        return (1.0 * others[0] - 1.0 * others[1]) * (1 if name == "where" else -1)
    return None


def _step(lead: Tensor) -> Tensor:
    return (lead / (_SOFTNESS * _deviation(lead))).sigmoid()


def _deviation(values: Tensor) -> Tensor:
    """Returns each image's own deviation, so that its gradient does not depend on its batch."""
    plain = values.detach().nan_to_num(0, 0, 0)
    if plain.dim() < 2 or plain[0].numel() < 2:
        return plain.new_ones(())
    return plain.std(tuple(range(1, plain.dim())), keepdim=True).clamp_min(1e-12)


def _fixed(value: Any) -> Any:
    return (
        value.detach().nan_to_num(0, 0, 0) if isinstance(value, Tensor) else value if abs(value) < 1e30 else 0
    )
