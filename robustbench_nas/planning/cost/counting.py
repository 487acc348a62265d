"""What a network asks of any device: its arithmetic, its traffic, its launches and its memory."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from robustbench_nas.models.classifier import as_classifier
from robustbench_nas.models.cost import count_parameters, image_shape
from robustbench_nas.runtime.memory import kept_bytes
from robustbench_nas.runtime.torch_internals import Dispatching, leaves_of, map_tensors
from robustbench_nas.stages.work import Workload

_IMAGES = 64


class Counts(NamedTuple):
    """These are for one forward pass in float32. All but the last two are for each image."""

    operations: float
    moved_bytes: float
    kept_bytes: float
    launches: int
    parameters: int


class Counting:
    """Counts each network once: without values if it can, and else on one image."""

    def __init__(self) -> None:
        self._known: dict[str, Counts] = {}
        self._results: dict[str, Any] = {}

    def __call__(self, network: Workload, build: Callable[[], nn.Module] | None = None) -> Counts:
        """`build` takes the place of the network's own, for a caller that needs the model too."""
        name, build = network.name, build or network.build
        if name not in self._known and not network.is_given:
            with suppress(Exception):  # The user's code may need its values.
                model = (network.outline or build)().train()
                named = (*model.named_parameters(), *model.named_buffers())
                tensors = {key: value.to("meta") for key, value in named}
                x = torch.zeros(_IMAGES, *image_shape(network.info), device="meta")
                call = partial(torch.func.functional_call, model, tensors)
                self._known[name] = self._count(call, x, set(tensors.values()), count_parameters(model))
        if name not in self._known:
            x = network.first(1).batch(torch.arange(1), "cpu")
            with as_classifier(build(), x, network.info.classes, largest_batch=1) as model:
                weights = {*model.parameters(), *model.buffers()}
                self._known[name] = self._count(model, x, weights, count_parameters(model))
        return self._known[name]

    def _count(self, call: Callable[[Tensor], object], x: Tensor, weights: set[Tensor], size: int) -> Counts:
        from torch.utils.flop_counter import flop_registry  # It takes a while to import.

        moved, operations = list[int](), list[int]()

        def watch(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if function.is_view:
                return function(*args, **kwargs)
            result = self._shaped(function, args, kwargs) if x.is_meta else function(*args, **kwargs)
            tensors = (leaf for leaf in leaves_of((args, result)) if isinstance(leaf, Tensor))
            moved.append(sum(tensor.nbytes for tensor in tensors if tensor not in weights))
            if formula := flop_registry.get(function.overloadpacket):
                operations.append(formula(*args, **kwargs, out_val=result))
            return result

        with Dispatching(watch):
            kept = kept_bytes(call, x, weights)
        return Counts(sum(operations) / len(x), sum(moved) / len(x), kept, len(moved), size)

    def _shaped(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Torch works out most shapes slowly, in Python, and networks repeat the same calls."""
        call = repr((function, map_tensors(lambda one: (one.shape, one.dtype), (args, kwargs))))
        if call not in self._results:
            result = function(*args, **kwargs)
            if not any(result is argument for argument in args):
                self._results[call] = map_tensors(torch.empty_like, result)
            return result
        return map_tensors(torch.empty_like, self._results[call])
