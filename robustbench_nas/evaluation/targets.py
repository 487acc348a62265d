"""The classes that a targeted attack aims at."""

from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.values import derive_seed
from robustbench_nas.data.checking import as_tensor

TARGETED = " (targeted)"
"""This suffix follows a targeted attack's name."""


def choose_targets(wanted: Any, labels: Tensor, classes: int, seed: int) -> Tensor:
    """Gives the targets for "random" (a wrong class), "next" (the label plus one), a class, or a list."""
    if isinstance(wanted, str) and wanted in ("random", "next"):
        draws = ImageGenerator(derive_seed(seed, "targets"), torch.arange(len(labels))).uniform()
        further = (draws * (classes - 1)).long().clamp(max=classes - 2) if wanted == "random" else 0
        return (labels + 1 + further) % classes
    if isinstance(wanted, Integral) and not isinstance(wanted, bool):
        wanted = [int(wanted)] * len(labels)
    is_listed = isinstance(wanted, Tensor | np.ndarray | list | tuple)
    targets = as_tensor(wanted, "targets").cpu() if is_listed else torch.empty(0)
    if targets.shape != labels.shape or targets.is_floating_point():
        raise InputError(
            f'A target is "random", "next", a class, or a class for each of the {len(labels)} images.'
        )
    if targets.min() < 0 or targets.max() >= classes:
        raise InputError(f"The model has {classes} classes, so a target is from 0 to {classes - 1}.")
    return targets.long()
