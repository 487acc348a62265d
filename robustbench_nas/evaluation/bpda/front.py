"""Passing the gradient straight across a model's preprocessing (BPDA, Athalye et al. 2018).

Preprocessing is whatever still looks like the image: a tensor that a linear map of the image's channels
predicts well. A bridge leads from the image to the call that makes something else of such a tensor.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from robustbench_nas.evaluation.bpda.gaps import as_if, leaves_torch
from robustbench_nas.evaluation.bpda.sites import Site, SiteMode

_EXPLAINED = 0.3  # The fraction of a tensor's variance that the image must explain.
_NEGLIGIBLE = 0.1  # A channel with less weight than this, beside the main one, is noise in the fit.
_PATCH = 4
_ROUNDING = 1e-2


@dataclass(frozen=True)
class Bridge:
    """The tensor is about `weights @ image` plus a constant, once the image has been resized to `size`."""

    weights: Tensor
    size: torch.Size

    def across(self, x: Tensor) -> Tensor:
        resized = _resized(x, self.size)
        return (self.weights @ resized.flatten(2)).unflatten(2, self.size)


@dataclass(frozen=True)
class Exit:
    """A place where preprocessing ends."""

    bridge: Bridge
    is_linear: bool
    """Whether the model's own gradient is the bridge's already."""


class Bridged(SiteMode):
    def __init__(self, x: Tensor, bridges: Mapping[Site, Bridge]) -> None:
        super().__init__()
        self._x, self._bridges = x, bridges
        self._functions = {site[0] for site in bridges}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if leaves_torch(func):
            args = (args[0].detach(), *args[1:])
        elif func in self._functions and _is_batch(args, len(self._x)):
            bridge = self._bridges.get(self.site(func, args[0]))
            if bridge and self._x.requires_grad:
                with torch.enable_grad():
                    args = (as_if(args[0], bridge.across(self._x).reshape(args[0].shape)), *args[1:])
        return func(*args, **(kwargs or {}))


class _Exits(SiteMode):
    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self._x = x
        self.found: dict[Site, tuple[Bridge, Tensor]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not _is_batch(args, len(self._x)):
            return func(*args, **(kwargs or {}))
        site, bridge = self.site(func, args[0]), self._fit(args[0])
        taken = args[0].clone() if bridge else args[0]  # The call may work in place.
        result = func(*args, **(kwargs or {}))
        goes_on = _is_batch([result], len(self._x))
        if bridge and goes_on and not (result.shape == taken.shape and self._fit(result)):
            self.found[site] = bridge, taken
        return result

    def _fit(self, tensor: Tensor) -> Bridge | None:
        x = self._x
        if tensor.dim() != 4:
            return fit_bridge(x, tensor.reshape(x.shape)) if tensor.numel() == x.numel() else None
        # A code such as the thermometer's has more channels than the image, and no gradient.
        is_code = tensor.shape[2:] == x.shape[2:] and x.requires_grad and not tensor.requires_grad
        return fit_bridge(x, tensor) if tensor.shape[1] <= x.shape[1] or is_code else None


def find_exits(model: Callable[[Tensor], Tensor], like: Tensor, differentiable: bool) -> dict[Site, Exit]:
    """Returns the ends of the model's preprocessing, for images like those of `like`."""
    x = made_up_images(like).requires_grad_(differentiable)
    with torch.set_grad_enabled(differentiable), _Exits(x) as exits:
        model(x)
    return {
        site: Exit(bridge, _same_gradient(x, tensor, bridge))
        for site, (bridge, tensor) in exits.found.items()
    }


def made_up_images(like: Tensor) -> Tensor:
    """Patches of unrelated colours, which fill the pixel range and survive compression and blurring."""
    count, channels, height, width = like.shape
    grid = (max(2, height // _PATCH), max(2, width // _PATCH))
    patches = torch.rand(count, channels, *grid, generator=torch.Generator().manual_seed(0))
    return (2 * _resized(patches, like.shape[2:]) - 0.5).clamp(0, 1).to(like.device)


def fit_bridge(x: Tensor, tensor: Tensor) -> Bridge | None:
    """Returns the least-squares fit, if it is a good one."""
    inputs, outputs = (
        images.detach().cpu().double().transpose(0, 1).flatten(1)
        for images in (_resized(x.detach(), tensor.shape[2:]), tensor)
    )
    if not outputs.isfinite().all() or outputs.shape[1] < 4 * len(inputs):
        return None
    centred, targets = inputs - inputs.mean(1, keepdim=True), outputs - outputs.mean(1, keepdim=True)
    weights = targets @ centred.T @ torch.linalg.pinv(centred @ centred.T, hermitian=True)
    weights *= weights.abs() >= _NEGLIGIBLE * weights.abs().amax(1, keepdim=True)
    if (targets - weights @ centred).square().sum() >= (1 - _EXPLAINED) * targets.square().sum():
        return None
    return Bridge(weights.float().to(x.device), tensor.shape[2:])


def _same_gradient(x: Tensor, tensor: Tensor, bridge: Bridge) -> bool:
    if not (x.requires_grad and tensor.requires_grad):
        return False
    direction = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0)).to(tensor)
    with torch.enable_grad():
        own, straight = (
            torch.autograd.grad(end, x, direction.to(end), retain_graph=True, materialize_grads=True)[0]
            for end in (tensor, bridge.across(x).reshape(tensor.shape))
        )
    return bool((own - straight).norm() <= _ROUNDING * straight.norm())


def _is_batch(args: Any, count: int) -> bool:
    first = args[0] if args else None
    return isinstance(first, Tensor) and first.is_floating_point() and first.dim() > 1 and len(first) == count


def _resized(x: Tensor, size: torch.Size) -> Tensor:
    return x if x.shape[2:] == size else F.interpolate(x, size, mode="bilinear")
