"""A private copy of a model that is faster to attack: batch norm folded away, and channels-last on a CPU."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode

from robustbench_nas.evaluation.probes.gradient_errors import graph_nodes
from robustbench_nas.ops.conv_bn import ConvBN
from robustbench_nas.ops.folded_denoise import FoldedDenoise, can_fold
from robustbench_nas.ops.strided import make_safe_for_channels_last
from robustbench_nas.runtime.torch_internals import is_hooked, leaves_of

_LOGIT_ROUNDING = 1e-4
_GRADIENT_ROUNDING = 2e-2  # Rounding tips a few ReLUs, and each moves the gradient by a visible step.


def fast_copy(model: nn.Module, x: Tensor, seen_as: Callable[[nn.Module], nn.Module]) -> nn.Module | None:
    """Returns a copy of `model` whose logits and gradients agree with it at the images `x`, if a faster one
    does.

    `seen_as` wraps either of the two as attacks get it.
    """
    kinds, denoises = set(map(type, model.modules())), any(map(can_fold, model.modules()))
    # Our own convolutions fold themselves, and are channels-last already.
    has_plain_layers = ConvBN not in kinds and nn.Conv2d in kinds and (x.is_cpu or nn.BatchNorm2d in kinds)
    if not (has_plain_layers or denoises):
        return None
    # Flat backgrounds make ties in max pools, which each layout may break in its own way.
    x = x + 0.01 * (torch.rand(x.shape, generator=torch.Generator().manual_seed(0)).to(x) - x)
    seen = seen_as(model)  # This may run the model, which must not count as a use of its layers.
    with _Layers(model.named_modules() if has_plain_layers else ()) as layers:
        point = x.clone().requires_grad_()
        logits = seen(point)
    nodes = [node.name() for node in graph_nodes(logits)]
    if not (layers.pairs or denoises or any(name.startswith("MaxPool") for name in nodes)):
        return None  # Channels-last gains little in convolutions alone.
    # On a GPU channels-last gains little in float32, and meets faults of pooling and batch norm. On a CPU
    # it meets one of strided convolutions, which can be avoided only in those that are layers.
    convolutions = sum(name.startswith("Convolution") for name in nodes)
    layouts = [True] * (x.is_cpu and convolutions == layers.convolutions) + [False] * bool(
        layers.pairs or denoises
    )
    expected = logits.detach(), _gradient(logits, point)
    for channels_last in layouts:
        try:
            twin = _folded(model, layers.pairs, channels_last)
            logits = seen_as(twin)(point)
            if agree(logits, expected[0], _LOGIT_ROUNDING) and agree(
                _gradient(logits, point), expected[1], _GRADIENT_ROUNDING
            ):
                return twin
        except Exception:
            continue  # The model cannot be copied, or it calls `view`. It is then attacked as it is.
    return None


class _Layers(TorchFunctionMode):
    """Watches a forward pass for convolutions whose output goes to one batch norm, and nowhere else."""

    def __init__(self, layers: Iterable[tuple[str, nn.Module]]) -> None:
        super().__init__()
        self.convolutions = 0
        self._convs: dict[int, str] = {}
        self._norms: dict[int, str] = {}
        for name, layer in layers:
            if is_hooked(layer):
                continue
            if type(layer) is nn.Conv2d:
                self._convs[id(layer.weight)] = name
            elif type(layer) is nn.BatchNorm2d and not layer.training and layer.running_mean is not None:
                self._norms[id(layer.running_mean)] = name
        self._calls: Counter[str | None] = Counter()
        self._outputs: dict[int, tuple[str, Tensor, list[str | None]]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, given = func(*args, **(kwargs or {})), leaves_of((args, kwargs))
        conv = self._convs.get(id(args[1])) if func is torch.conv2d else None
        norm = self._norms.get(id(args[1])) if func is nn.functional.batch_norm else None
        self._calls.update([conv, norm])
        if any(isinstance(part, Tensor) for part in leaves_of(result)):
            for value in (value for value in given if id(value) in self._outputs):
                self._outputs[id(value)][2].append(norm)
        if conv is not None:
            self.convolutions += 1
            self._outputs[id(result)] = conv, result, []
        return result

    @property
    def pairs(self) -> dict[str, str]:
        return {
            conv: users[0]
            for conv, _, users in self._outputs.values()
            if len(users) == 1 and users[0] is not None and self._calls[conv] == self._calls[users[0]] == 1
        }


def _folded(model: nn.Module, pairs: dict[str, str], channels_last: bool) -> nn.Module:
    twin = copy.deepcopy(model)
    layers: dict[str, Any] = dict(twin.named_modules())
    for conv_name, norm_name in pairs.items():
        conv, norm = layers[conv_name], layers[norm_name]
        statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
        twin.set_submodule(norm_name, nn.Identity())
    for layer in filter(can_fold, layers.values()):
        layer.__class__ = FoldedDenoise
    if channels_last and make_safe_for_channels_last(twin):
        for conv in layers.values():
            if isinstance(conv, nn.Conv2d):
                conv.to(memory_format=torch.channels_last)
    return twin.requires_grad_(False)


def _gradient(logits: Tensor, x: Tensor) -> Tensor:
    direction = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0)).to(logits)
    return torch.autograd.grad(logits, x, direction)[0]


def agree(found: Tensor, expected: Tensor, fraction: float) -> bool:
    """Says whether `found` is within `fraction` of `expected`. All zeros would show nothing, so fail."""
    return bool((found.detach() - expected).norm() < fraction * expected.norm())
