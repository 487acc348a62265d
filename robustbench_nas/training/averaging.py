"""A moving average of a network's weights and batch norm statistics."""

from collections import defaultdict
from collections.abc import Iterator
from copy import deepcopy
from itertools import chain

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn


class WeightAverage(nn.Module):
    """Torch's `AveragedModel` gives the same numbers, but copies its count to the GPU in every step."""

    n_averaged: Tensor

    def __init__(self, model: nn.Module, decay: float) -> None:
        super().__init__()
        self.module = deepcopy(model)
        self._blend = get_ema_multi_avg_fn(decay)
        self.register_buffer("n_averaged", torch.tensor(0))

    @torch.no_grad()
    def update(self, model: nn.Module) -> None:
        by_dtype = defaultdict(list)
        for average, current in zip(_tensors(self.module), _tensors(model), strict=True):
            by_dtype[average.dtype].append((average, current))
        for pairs in by_dtype.values():
            averages, currents = map(list, zip(*pairs, strict=True))
            if self.n_averaged:
                self._blend(averages, currents, None)
            else:
                torch._foreach_copy_(averages, currents)
        self.n_averaged += 1


def _tensors(model: nn.Module) -> Iterator[Tensor]:
    return chain(model.parameters(), model.buffers())
