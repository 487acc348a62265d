"""A moving average of a network's weights and batch norm statistics."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_nas.models.borrowing import kept_as_it_is
from robustbench_nas.runtime.torch_internals import lerp_all
from robustbench_nas.training.settings import TrainSettings


class WeightAverage:
    """It holds tensors and no second network, since some networks cannot be copied."""

    def __init__(self, model: nn.Module, settings: TrainSettings) -> None:
        self._model, self._settings, self._steps = model.train(), settings, 0
        self._names = _averaged(model, settings.average_statistics)
        self._averages = {name: tensor.detach().clone() for name, tensor in self._tensors()}

    @torch.no_grad()
    def update(self) -> None:
        decay = self._settings.average if self._steps else 0.0
        if self._settings.average_warmup:
            decay = min(decay, (1 + self._steps) / (10 + self._steps))
        if current := dict(self._tensors()):
            lerp_all([self._averages[name] for name in current], list(current.values()), 1 - decay)
        self._steps += 1

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Meanwhile the network has the averages in place of its own tensors."""
        with kept_as_it_is(self._model):
            for name, tensor in self._tensors():
                tensor.detach().copy_(self._averages[name])
            yield

    def state_dict(self) -> dict[str, Any]:
        return {"averages": self._averages, "steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps = state["steps"]
        for name, average in self._averages.items():
            average.copy_(state["averages"][name])

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        tensors = chain(self._model.named_parameters(), self._model.named_buffers())
        return ((name, tensor) for name, tensor in tensors if name in self._names)


def _averaged(model: nn.Module, with_statistics: bool) -> set[str]:
    """Other buffers are masks, caches and counts, of which an average means nothing."""
    names = {name for name, weight in model.named_parameters() if weight.requires_grad}
    statistics = (name for name, _ in model.named_buffers() if name.endswith(("running_mean", "running_var")))
    return names.union(statistics) if with_statistics else names
