"""Mending the gaps in a model's graph, wherever they are: steps, `detach`, `no_grad`, integers and NumPy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robustbench_nas.evaluation.bpda.selections import JumpFinder
from robustbench_nas.evaluation.probes.gradient_errors import graph_nodes, has_no_derivative
from robustbench_nas.runtime.torch_internals import saved, switches_autograd

# These are all of autograd's nodes whose derivative is zero everywhere. The two divisions can round.
_STEPS = {
    f"{name}Backward{form}" for name in ("Round", "Floor", "Ceil", "Trunc", "Sign", "Sgn") for form in "01"
}
_DIVISIONS = {"DivBackward2", "DivBackward3"}
_DETACHING = (Tensor.detach, torch.detach, Tensor.detach_, Tensor.data.__get__)  # type: ignore[attr-defined]
_DIFFERENTIATING = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_SETTING_REQUIRES_GRAD = Tensor.requires_grad.__set__  # type: ignore[attr-defined]


def pass_through_steps(output: Tensor) -> bool:
    """Make each rounding and sign on the way to `output` pass its gradient on. Returns whether there is one.

    It works on the recorded graph, so it reaches into TorchScript too.
    """
    found = False
    for node in graph_nodes(output):
        if node.name() in _STEPS:
            node.register_hook(partial(straight, 1))
        elif node.name() in _DIVISIONS and saved(node, "rounding_mode") and not node.next_functions[-1][0]:
            node.register_hook(partial(straight, saved(node, "other")))
        else:
            continue
        found = True
    return found


def straight(divisor: Any, own: tuple[Any, ...], incoming: tuple[Any, ...]) -> tuple[Any, ...]:
    """Passes the incoming gradient on in place of the node's own, as a hook for a node of the graph."""
    return own if own[0] is None or incoming[0] is None else (incoming[0] / divisor, *own[1:])


def leaves_torch(function: Callable[..., Any]) -> bool:
    return function in (Tensor.numpy, Tensor.__array__, Tensor.tolist)


def as_if(value: Tensor, route: Tensor) -> Tensor:
    """Returns `value`, sharing its memory, with the gradient going to `route` instead."""
    return _AsIf.apply(route, [value])


class _AsIf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: Tensor, hidden: list[Tensor]) -> Tensor:
        # Autograd does not look into the list, so it lets the model go on in place.
        # The operator is used because `Reconnected` turns the method of that name off.
        return hidden[0].clone() if hidden[0].is_inference() else torch.ops.aten.detach(hidden[0])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class GapFinder(TorchFunctionMode):
    """Notes whether a forward pass does something that `Reconnected` or `Softened` would undo."""

    def __init__(self) -> None:
        super().__init__()
        self.found, self.jumps = False, JumpFinder()

    def run(self, model: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        with self.jumps, self:
            return model(x)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if _has_gradient(args):
            self.found |= func in _DETACHING or (_is_cast(args[0], result) and result.dtype != torch.bool)
        self.found |= switches_autograd(func) and not args[0]
        return result


class Reconnected(TorchFunctionMode):
    """In this mode autograd stays on, and `detach` does nothing.

    Where values leave autograd as integers or arrays, the next tensor of their shape that has no gradient
    takes theirs, scaled by how much it follows them.
    """

    def __init__(self) -> None:
        super().__init__()
        self._left: dict[torch.Size, Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _DIFFERENTIATING:  # The model's own backward pass must not free the attack's graph.
            return func(*args, **kwargs | {"retain_graph": True})
        if _has_gradient(args):
            if func in _DETACHING or func == _SETTING_REQUIRES_GRAD:
                return args[0]
            if leaves_torch(func):
                self._left[args[0].shape] = args[0]
                return func(args[0].detach(), *args[1:], **kwargs)
        with torch.inference_mode(False):  # This turns autograd on as well.
            if self._left:
                args = [self._rejoined(value) for value in args]
            result = func(*args, **kwargs)
            if _has_gradient(args) and isinstance(result, Tensor) and result.shape == args[0].shape:
                if result.grad_fn and has_no_derivative(result.grad_fn):
                    return _following(result, args[0])
                if _is_cast(args[0], result):
                    self._left[result.shape] = args[0]
            return result

    def _rejoined(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_floating_point() and not value.requires_grad:
            source = self._left.get(value.shape)
            return value if source is None else _following(value, source)
        return value


def _following(value: Tensor, source: Tensor) -> Tensor:
    centred = source.detach() - source.detach().mean()
    slope = (centred * value.detach()).sum() / centred.square().sum()
    return as_if(value, slope.nan_to_num(0, 0, 0) * source)


def _has_gradient(args: Any) -> bool:
    return bool(args) and isinstance(args[0], Tensor) and args[0].requires_grad


def _is_cast(source: Tensor, result: Any) -> bool:
    return isinstance(result, Tensor) and result.shape == source.shape and not result.is_floating_point()
