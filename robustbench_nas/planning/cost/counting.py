"""What a network asks of any device: its arithmetic, its traffic, its launches and its memory."""

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from robustbench_nas.models.cost import count_multiply_adds, count_parameters, image_shape
from robustbench_nas.planning.cost.speed import Workload
from robustbench_nas.runtime.memory import kept_bytes
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.runtime.torch_internals import Dispatching, leaves_of

_IMAGES = 64


class Counts(NamedTuple):
    """For one forward pass in float32. All but the last two are for each image."""

    operations: float
    moved_bytes: float
    kept_bytes: float
    launches: int
    parameters: int


class Counting:
    """Each network is counted once, on tensors that have shapes and no values."""

    def __init__(self) -> None:
        self._known: dict[str, Counts | None] = {}

    def __call__(self, work: Workload) -> Counts:
        """It raises RuntimeError for a network that needs its values."""
        if work.name not in self._known:
            self._known[work.name] = None
            with seeded_globals(0), suppress(Exception):
                self._known[work.name] = _count(work.outline(), image_shape(work.info))
        if (counts := self._known[work.name]) is None:
            raise RuntimeError("The network cannot be counted.")
        return counts


def _count(model: nn.Module, shape: tuple[int, ...]) -> Counts:
    moved: list[int] = []

    def watch(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        if not function.is_view:
            moved.append(sum(leaf.nbytes for leaf in leaves_of((args, result)) if isinstance(leaf, Tensor)))
        return result

    operations = 2 * count_multiply_adds(model, shape)
    tensors = {name: value.to("meta") for name, value in (*model.named_parameters(), *model.named_buffers())}
    x = torch.zeros(_IMAGES, *shape, device="meta")
    with Dispatching(watch):
        kept = kept_bytes(partial(torch.func.functional_call, model.train(), tensors), x, tensors.values())
    return Counts(operations, sum(moved) / _IMAGES, kept, len(moved), count_parameters(model))
