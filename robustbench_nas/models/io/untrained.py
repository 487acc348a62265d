"""Telling that weights were never trained."""

import math
from collections.abc import Iterable

import torch
from torch import nn

from robustbench_nas.core.results import ResultWarning
from robustbench_nas.core.warning_codes import Code
from robustbench_nas.models.borrowing import all_modules

# With fewer weights, a trained layer could pass for a new one by chance.
_FEWEST_WEIGHTS = 200
_FEWEST_CONSTANT_VECTORS = 3


def weight_that_differs(first: nn.Module, second: nn.Module) -> str | None:
    """The name of one that is not the same in two builds of a network."""
    names = {id(weight): name for name, weight in first.named_parameters()}
    for one, other in zip(all_modules(first), all_modules(second), strict=False):
        for (name, weight), again in zip(
            one.named_parameters(recurse=False), other.parameters(recurse=False), strict=False
        ):
            if not torch.allclose(weight, again, rtol=0, atol=0, equal_nan=True):
                return names.get(id(weight), f"a {type(one).__name__}'s {name}")
    return None


def untrained_warnings(model: nn.Module, text: str) -> list[ResultWarning]:
    """By the marks that initialisers leave, which a fixed seed or a saved copy keeps."""
    modules = list(all_modules(model))
    layers = [module for module in modules if isinstance(module, nn.Linear | nn.Conv2d)]
    if layers and _is_as_torch_makes_it(layers[-1]):
        sign = "The weights of its last layer are spread exactly as torch draws new ones"
    elif _has_only_constant_vectors(modules):
        sign = "Each of its biases and scales still has a single value throughout"
    else:
        return []
    message = (
        f"{text} looks untrained. {sign}. Give trained weights with --weights, and if its code loads some, "
        "check that strict=False skips none."
    )
    return [Code.UNTRAINED_WEIGHTS(message)]


def _is_as_torch_makes_it(layer: nn.Linear | nn.Conv2d) -> bool:
    """Uniform within 1 / sqrt(inputs). Training soon takes some weight past that bound."""
    weight = layer.weight.detach().float()
    if (count := weight.numel()) < _FEWEST_WEIGHTS:
        return False
    fractions = weight.abs() * math.sqrt(weight[0].numel())
    fills_the_range = 1 - 10 / count < fractions.max() <= 1 + 1e-6
    return bool(fills_the_range and abs(fractions.mean() - 0.5) < 4 / math.sqrt(12 * count))


def _has_only_constant_vectors(modules: Iterable[nn.Module]) -> bool:
    """Other initialisers set every bias and every scale of a norm to 0 or 1."""
    vectors = [
        weight
        for module in modules
        for weight in module.parameters(recurse=False)
        if weight.ndim == 1 and len(weight) > 1
    ]
    return len(vectors) >= _FEWEST_CONSTANT_VECTORS and all(bool((each == each[0]).all()) for each in vectors)
