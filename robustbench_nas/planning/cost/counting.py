"""What work asks of any device: its arithmetic, its traffic, its launches and its memory."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from robustbench_nas.models.classifier import as_classifier
from robustbench_nas.models.cost import count_parameters, image_shape, operations_of
from robustbench_nas.runtime.memory import kept_bytes
from robustbench_nas.runtime.torch_internals import Dispatching
from robustbench_nas.stages.work import Effort, Passes, Workload

_IMAGES = 64


class Counts(NamedTuple):
    """These are in float32. The first three are for each image, and the others for each batch."""

    operations: float
    moved_bytes: float
    kept_bytes: float
    launches: float
    parameters: int


class Counting:
    """Counts each network's forward pass once: without values if it can, and else on one image."""

    def __init__(self) -> None:
        self._networks: dict[str, Counts] = {}
        self._efforts: dict[str, Effort] = {}
        self._results: dict[object, Any] = {}

    def __call__(self, work: Passes, build: Callable[[], nn.Module] | None = None) -> Counts:
        """`build` takes the place of the network's own, for a caller that needs the model too."""
        if (network := work.network).name not in self._networks:
            self._networks[network.name] = self._forward_pass(network, build or network.build)
        if work.name not in self._efforts:
            self._efforts[work.name] = work.effort()
        operations, moved, kept, launches, parameters = self._networks[network.name]
        computed, held = self._efforts[work.name]
        return Counts(computed * operations, computed * moved, held * kept, computed * launches, parameters)

    def _forward_pass(self, network: Workload, build: Callable[[], nn.Module]) -> Counts:
        if not network.is_given:
            with suppress(Exception):  # The user's code may need its values.
                model = (network.outline or build)().train()
                named = (*model.named_parameters(), *model.named_buffers())
                tensors = {name: value.to("meta") for name, value in named}
                x = torch.zeros(_IMAGES, *image_shape(network.info), device="meta")
                call = partial(torch.func.functional_call, model, tensors)
                return self._watched(call, x, tensors.values(), count_parameters(model))
        x = network.first(1).batch(torch.arange(1), "cpu")
        with as_classifier(build(), x, network.info.classes, largest_batch=1) as model:
            return self._watched(model, x, model.parameters(), count_parameters(model))

    def _watched(
        self, call: Callable[[Tensor], object], x: Tensor, own: Iterable[Tensor], size: int
    ) -> Counts:
        moved, operations, weights = list[int](), list[int](), set(own)

        def watch(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if function.is_view:
                return function(*args, **kwargs)
            result = self._shaped(function, args, kwargs) if x.is_meta else function(*args, **kwargs)
            parts = (*args, *(result if isinstance(result, tuple) else [result]))
            moved.append(sum(one.nbytes for one in parts if isinstance(one, Tensor) and one not in weights))
            operations.append(operations_of(function, args, kwargs, result))
            return result

        with Dispatching(watch):
            kept = kept_bytes(call, x, weights)
        return Counts(sum(operations) / len(x), sum(moved) / len(x), kept, len(moved), size)

    def _shaped(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Torch works out most shapes slowly, in Python, and networks repeat the same calls."""
        call = function, _outlined((args, *kwargs.items()))
        if call in self._results:
            return _renewed(self._results[call])
        result = function(*args, **kwargs)
        parts = result if isinstance(result, tuple) else [result]
        if all(
            isinstance(one, Tensor) and one.is_meta and not any(one is it for it in args) for one in parts
        ):
            self._results[call] = _renewed(result)
        return result


def _outlined(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    return tuple(map(_outlined, value)) if isinstance(value, list | tuple) else value


def _renewed(result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(map(_renewed, result))
    return torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device="meta")
