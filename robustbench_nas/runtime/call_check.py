"""Repeating a network's torch calls one by one on the CPU, to find those that a device gets wrong.

Both sides get the same inputs, so rounding cannot build up from layer to layer or tip a ReLU the other way.
"""

import math
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

_CPU = torch.device("cpu")
# Rounding in float32 stays far below this, even in the Winograd and FFT forms of a convolution.
TOLERANCE = 0.01
_HALF_PRECISION_TOLERANCE = 0.1
_UNINITIALISED = (torch.empty_like, Tensor.new_empty, Tensor.new)


@dataclass(frozen=True)
class WrongCall:
    function: Callable[..., Any]
    description: str


def relative_gap(found: Tensor, expected: Tensor, floor: float = 0.0) -> float:
    """The size of the difference as a share of the expected size, wherever the expected value is finite.

    `floor` is added to the expected size of each value, for results that are nothing but rounding.
    """
    found_values, values = (tensor.detach().cpu().double().numpy() for tensor in (found, expected))
    finite = np.isfinite(values)
    difference = np.linalg.norm(found_values[finite] - values[finite])
    size = np.linalg.norm(values[finite]) + floor * values.size**0.5 + 1e-30
    return float(difference / size) if np.isfinite(difference) else math.inf


def wrong_calls(model: nn.Module, x: Tensor, *, weights: bool) -> list[WrongCall]:
    """The calls in `model(x)` whose result or gradient differs from the CPU's."""
    x = x.detach().requires_grad_().clone()
    with _Checker(model, weights) as checker:
        model(x)
    return checker.wrong


class _Checker(TorchFunctionMode):
    def __init__(self, model: nn.Module, weights: bool) -> None:
        super().__init__()
        self.wrong: list[WrongCall] = []
        self._names = {id(module): name for name, module in model.named_modules()}
        self._weights = weights
        self._seen: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves, structure = tree_flatten((args, kwargs or {}))
        name = getattr(func, "__name__", str(func))
        on_device = any(not tensor.is_cpu for tensor in _floats(leaves))
        if on_device and name not in ("__get__", "__set__") and func not in _UNINITIALISED:
            # A kernel is chosen by shapes and options, so a second call of the same form tells nothing new.
            form = repr([id(func), *map(_form, leaves)])
            if form not in self._seen:
                self._seen.add(form)
                if fault := self._fault(_Call(func, leaves, structure, self._weights)):
                    self.wrong.append(WrongCall(func, f"{name} in {self._layer()} {fault}"))
        return func(*args, **(kwargs or {}))

    def _layer(self) -> str:
        """The innermost running module. Hooks would tell too, but they change what some layers compute."""
        owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
        layer = next(owner for owner in owners if id(owner) in self._names)
        name = self._names[id(layer)]
        return (f"layer {name!r}" if name else "the model") + f" ({type(layer).__name__})"

    def _fault(self, call: "_Call") -> str | None:
        try:
            state = torch.get_rng_state()
            expected = call.repeat(on_cpu=True)
        except Exception:
            return None  # The CPU cannot make this call, so there is nothing to compare with.
        if not expected or not torch.equal(state, torch.get_rng_state()):
            return None  # Devices draw different random numbers.
        try:
            found = call.repeat(on_cpu=False)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError) as error:
            return f"fails ({error})"
        for part, value in expected.items():
            gap = relative_gap(found[part], value, floor=1e-6)
            if gap > (TOLERANCE if found[part].element_size() >= 4 else _HALF_PRECISION_TOLERANCE):
                return f"gives a {part[0]} that is {gap:.0%} off the CPU's"
        return None


@dataclass(frozen=True)
class _Call:
    function: Callable[..., Any]
    leaves: list[Any]
    structure: Any
    weights: bool

    def repeat(self, *, on_cpu: bool) -> dict[tuple[str, int], Tensor]:
        """The call's results and gradients, computed from copies, since it may write to its inputs."""
        leaves = [self._copy(leaf, on_cpu) for leaf in self.leaves]
        versions = [(tensor, tensor._version) for tensor in _floats(leaves)]
        # Where the call overwrites an input, the gradient is wanted for the value that it had before.
        edges = [get_gradient_edge(tensor) for tensor, _ in versions if tensor.requires_grad]
        args, kwargs = tree_unflatten(leaves, self.structure)
        results = _floats(tree_leaves(self.function(*args, **kwargs)))
        # Where a call has several results, such as an SVD's, the later ones or their signs may be arbitrary.
        if len(results) != 1:
            return {}
        parts = {("result", -1): results[0]}
        for index, (tensor, version) in enumerate(versions):
            # An input that the CPU has written to is a result too.
            if not on_cpu or tensor._version != version:
                parts["result", index] = tensor
        if edges and results[0].requires_grad:
            direction = torch.randn(results[0].shape, generator=torch.Generator().manual_seed(0))
            direction = torch.empty_like(results[0]).copy_(direction)
            gradients = torch.autograd.grad(results[0], edges, direction, allow_unused=True)
            parts |= {("gradient", index): each for index, each in enumerate(gradients) if each is not None}
        return parts

    def _copy(self, leaf: Any, on_cpu: bool) -> Any:
        if isinstance(leaf, torch.device) and on_cpu:
            return _CPU
        if not isinstance(leaf, Tensor):
            return leaf
        source = leaf.detach().cpu().contiguous() if on_cpu else leaf.detach()
        if leaf.requires_grad and (self.weights or not isinstance(leaf, nn.Parameter)):
            source.requires_grad_()
        return source.clone()


def _floats(leaves: Iterable[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def _form(leaf: Any) -> Any:
    return (leaf.shape, leaf.stride(), leaf.dtype, leaf.requires_grad) if isinstance(leaf, Tensor) else leaf
