"""Repeating a network's torch calls one by one on the CPU, to find those that a device gets wrong.

Both sides get the same inputs, so rounding cannot build up from layer to layer or tip a ReLU the other way.
"""

import math
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from robustbench_nas.runtime.torch_internals import flattened, leaves_of, unflattened, write_count

_CPU = torch.device("cpu")
# Rounding in float32 stays far below this, even in the Winograd and FFT forms of a convolution.
_TOLERANCE = 0.01
_HALF_PRECISION_TOLERANCE = 0.1
_UNINITIALISED = (torch.empty_like, Tensor.new_empty, Tensor.new)


@dataclass(frozen=True)
class WrongCall:
    function: Callable[..., Any]
    description: str


def relative_gap(found: Tensor, expected: Tensor, floor: float = 0.0) -> float:
    """The size of the difference as a fraction of the expected size, wherever the expected value is finite.

    `floor` is added to the expected size of each value, for results that are nothing but rounding.
    """
    found_values, values = (tensor.detach().cpu().double().numpy() for tensor in (found, expected))
    finite = np.isfinite(values)
    difference = np.linalg.norm(found_values[finite] - values[finite])
    size = np.linalg.norm(values[finite]) + floor * values.size**0.5 + 1e-30
    return float(difference / size) if np.isfinite(difference) else math.inf


class CallCheck(TorchFunctionMode):
    """Runs `model(x)`, and checks each call's result and gradients. `weights` includes those of weights."""

    def __init__(self, model: nn.Module, x: Tensor, *, weights: bool) -> None:
        super().__init__()
        self.wrong: list[WrongCall] = []
        self.repeatable = True
        """False if the CPU must get other logits: the model has a GPU's generator, or rounds to 16 bits."""
        self._names = {id(module): name for name, module in model.named_modules()}
        self._weights = weights
        self._seen: set[str] = set()
        x = x.detach().requires_grad_().clone()
        with self:
            model(x)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves, structure = flattened((args, kwargs or {}))
        name = getattr(func, "__name__", str(func))
        floats = _floats(leaves)
        draws = any(isinstance(leaf, torch.Generator) and leaf.device != _CPU for leaf in leaves)
        if draws or any(map(_is_half, floats)):
            self.repeatable = False
        on_device = any(not tensor.is_cpu for tensor in floats)
        if on_device and name not in ("__get__", "__set__") and func not in _UNINITIALISED:
            # A kernel is chosen by shapes and options, so a second call of the same form tells nothing new.
            form = repr([id(func), *map(_form, leaves)])
            if form not in self._seen:
                self._seen.add(form)
                call = _Call(func, leaves, structure, self._weights)
                if call.fault() and (fault := call.without_ties().fault()):
                    self.wrong.append(WrongCall(func, f"{name} in {self._layer()} {fault}"))
        return func(*args, **(kwargs or {}))

    def _layer(self) -> str:
        """The innermost running module. Hooks would tell too, but they change what some layers compute."""
        owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
        layer = next(owner for owner in owners if id(owner) in self._names)
        name = self._names[id(layer)]
        return (f"layer {name!r}" if name else "the model") + f" ({type(layer).__name__})"


@dataclass(frozen=True)
class _Call:
    function: Callable[..., Any]
    leaves: list[Any]
    structure: Any
    weights: bool

    def fault(self) -> str | None:
        try:
            state = torch.get_rng_state()
            expected = self._repeat(on_cpu=True)
        except Exception:
            return None  # The CPU cannot make this call, so there is nothing to compare with.
        if not expected or not torch.equal(state, torch.get_rng_state()):
            return None  # Devices draw different random numbers.
        try:
            found = self._repeat(on_cpu=False)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError) as error:
            return f"fails ({error})"
        for part, value in expected.items():
            gap = relative_gap(found[part], value, floor=1e-6)
            if gap > (_HALF_PRECISION_TOLERANCE if _is_half(found[part]) else _TOLERANCE):
                return f"gives a {part[0]} that is {gap:.0%} off the CPU's"
        return None

    def without_ties(self) -> "_Call":
        """The same call on noisy activations. Among equal values, a device may pick any as the largest."""
        generator = torch.Generator().manual_seed(1)

        def noisy(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor) or not leaf.requires_grad or isinstance(leaf, nn.Parameter):
                return leaf
            noise = torch.rand(leaf.shape, generator=generator).to(leaf)
            return leaf.detach().clone().add_(noise).requires_grad_()

        return replace(self, leaves=list(map(noisy, self.leaves)))

    def _repeat(self, *, on_cpu: bool) -> dict[tuple[str, int], Tensor]:
        """The call's results and gradients, computed from copies, since it may write to its inputs."""
        leaves = [self._copy(leaf, on_cpu) for leaf in self.leaves]
        versions = [(tensor, write_count(tensor)) for tensor in _floats(leaves)]
        # Where the call overwrites an input, the gradient is wanted for the value that it had before.
        edges = [get_gradient_edge(tensor) for tensor, _ in versions if tensor.requires_grad]
        args, kwargs = unflattened(leaves, self.structure)
        results = _floats(leaves_of(self.function(*args, **kwargs)))
        # Where a call has several results, such as an SVD's, the later ones or their signs may be arbitrary.
        if len(results) != 1:
            return {}
        parts = {("result", -1): results[0]}
        for index, (tensor, version) in enumerate(versions):
            # An input that the CPU has written to is a result too.
            if not on_cpu or write_count(tensor) != version:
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


def _is_half(tensor: Tensor) -> bool:
    return tensor.dtype.itemsize < 4


def _form(leaf: Any) -> Any:
    return (leaf.shape, leaf.stride(), leaf.dtype, leaf.requires_grad) if isinstance(leaf, Tensor) else leaf
