"""Recording the calls of one run of a model. A run from which anything escapes the record is refused."""

import threading
from collections.abc import Callable
from dataclasses import astuple
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robustbench_nas.bounds.rule import RULES, Call, NoBoundsError, NoRuleError, Value
from robustbench_nas.runtime.torch_internals import (
    Dispatching,
    leaves_of,
    map_tensors,
    named_arguments,
    uncompiled,
    watched_class,
    without_torch_functions,
    written_arguments,
)

aten = torch.ops.aten
_MAKES_A_CONSTANT = {
    *("zeros_like", "ones_like", "full_like", "empty_like"),
    *("new_zeros", "new_ones", "new_full", "new_empty"),
}
# Only these may give Python something other than a tensor. Properties, such as `shape`, are `__get__`.
_READS_NO_VALUES = {
    *("__get__", "__hash__", "__len__", "__setitem__", "dim", "element_size", "get_device", "is_complex"),
    *("is_contiguous", "is_floating_point", "is_inference", "ndimension", "nelement", "numel"),
    *("register_hook", "result_type", "retain_grad", "size", "storage_offset", "stride", "type"),
}
_RUNS_PYTHON_ON_VALUES = {"apply_", "map_", "map2_"}
_MAY_ONLY_RESHAPE = {"as_strided", "expand", "permute", "select", "slice", "t", "transpose"}


class Recording(NamedTuple):
    """Node 0 is the image, and node i is what `calls[i - 1]` gives."""

    calls: list[Call | NoBoundsError]
    """An error stands for a tensor that no recorded call explains. It matters only if the logits use it."""
    output: Value


def record(model: Callable[[Tensor], Tensor], x: Tensor, *, training: bool) -> Recording:
    """Run `model` on a copy of `x`. In `training`, the constants of the calls keep their gradients."""
    recorder = _Recorder(len(x), training)
    try:
        x = recorder.follow(x.clone(), node=0)
        with uncompiled(), Dispatching(recorder.on_call):
            output = model(x)
    finally:
        recorder.let_go()
    if not recorder.varies(output):
        recorder.refuse("its output comes from outside torch, or ignores the image")
    value = recorder.argument(output)
    if recorder.refusal:
        raise recorder.refusal
    assert isinstance(value, Value)
    return Recording(recorder.calls, value)


def same_values(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool(((first == second) | first.isnan() & second.isnan()).all())


class _Followed(NamedTuple):
    tensor: Tensor
    """It is kept, so that no later tensor can have its id or its memory."""
    value: Value
    copy: Tensor | None


class _Recorder:
    """It sees ATen's calls through a dispatch mode, and Python's through the class of the tensors.

    A mode belongs to one thread and misses whatever reads memory directly. The class has neither gap.
    """

    def __init__(self, images: int, training: bool) -> None:
        self._images, self._training, self._thread = images, training, threading.get_ident()
        self._watched = watched_class(self._on_python_call)
        self._followed: list[_Followed] = []
        self._current: dict[int, dict[int, _Followed]] = {}
        """By memory and id, the tensors that still hold what their nodes do."""
        self._used: list[int] = []
        """The ids of the tensors that the recorded calls took, in order."""
        self.calls: list[Call | NoBoundsError] = []
        self.refusal: NoBoundsError | None = None

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or NoBoundsError(reason)

    def varies(self, tensor: Any) -> bool:
        return isinstance(tensor, Tensor) and tensor.numel() > 0 and _memory_of(tensor) in self._current

    def follow(self, tensor: Tensor, node: int) -> Tensor:
        value = Value.of(node, tensor.shape, self._images)
        self._followed.append(_Followed(tensor, value, None if self._training else tensor.clone()))
        self._current.setdefault(_memory_of(tensor), {})[id(tensor)] = self._followed[-1]
        if type(tensor) is Tensor:
            tensor.__class__ = self._watched
        return tensor

    def let_go(self) -> None:
        for tensor, *_ in self._followed:
            if type(tensor) is self._watched:
                tensor.__class__ = Tensor

    def argument(self, tensor: Tensor) -> Tensor | Value:
        if not self.varies(tensor):
            return tensor if self._training else tensor.clone()
        self._used.append(id(tensor))
        if (known := self._current[_memory_of(tensor)].get(id(tensor))) is None:
            node = self._add(NoBoundsError("a tensor is changed through a view of it"))
            return Value.of(node, tensor.shape, self._images)
        if known.copy is not None and not same_values(tensor, known.copy):
            self.refuse("a tensor is changed outside torch")
        return known.value

    def _add(self, call: Call | NoBoundsError) -> int:
        self.calls.append(call)
        return len(self.calls)

    def _on_python_call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if threading.get_ident() != self._thread:
            self.refuse("a part of it runs in another thread")
        start, result = len(self._used), function(*args, **kwargs)
        # Inside this call the class sees nothing, as when `new_tensor` reads a list of tensors.
        listed = _tensors_in([part for part in (*args, *kwargs.values()) if not isinstance(part, Tensor)])
        used = {*self._used[start:], *map(id, _tensors_in(result))}
        is_read = any(self.varies(part) and id(part) not in used for part in listed)
        if name == "__set__":
            if (attribute := getattr(function, "__self__").__name__) != "requires_grad":  # noqa: B009
                self.refuse(f"it assigns to a tensor's .{attribute}, which no call shows")
        elif (
            is_read or name in _RUNS_PYTHON_ON_VALUES or not (name in _READS_NO_VALUES or _tensors_in(result))
        ):
            self.refuse(f"values leave torch through {name}, as for NumPy or a decision in Python")
        return result

    def on_call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with without_torch_functions():
            return self._on_call(function, args, kwargs)

    def _on_call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, given = function.overloadpacket.__name__, named_arguments(function, args, kwargs)
        if self._training and name in ("bernoulli_", "native_dropout"):
            return self._without_dropout(name, args)
        if name in _MAKES_A_CONSTANT or not any(map(self.varies, leaves_of(given))):
            # Attention has this tag whether it drops anything or not.
            is_random = torch.Tag.nondeterministic_seeded in function.tags and given.get("dropout_p", 1)
            if is_random and not self._training:
                self.refuse(f"it is random, since it calls {name}")
            return function(*args, **kwargs)
        if function.namespace != "aten":
            self.refuse(f"there is no rule for {function}")
        elif name in ("split", "split_with_sizes", "unbind"):
            return self._one_by_one(name, function(*args, **kwargs), given["self"], given["dim"])
        elif name in ("mm", "bmm") and not (self.varies(args[0]) or self._training):
            return self._transposed(function, *args)
        elif name.removesuffix("_") not in RULES and not self._training:
            with Dispatching(self.on_call):  # In inference mode, torch leaves it to us to take a call apart.
                if (result := function.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        # The length of what `nonzero` finds can steer Python without any further call.
        masks = [part for part in leaves_of(args[1:]) if self.varies(part) and part.dtype == torch.bool]
        if torch.Tag.dynamic_output_shape in function.tags and (name != "index" or masks):
            self.refuse(f"the size of what {name} gives depends on the image")
        if "batch_norm" in name and given.get("training"):  # These few images must not move its statistics.
            args = (*args[:6], 0.0, *args[7:])
        return self._recorded(function, given, lambda: function(*args, **kwargs))

    def _recorded(self, function: Any, given: dict[str, Any], run: Callable[[], Any]) -> Any:
        name, written = function.overloadpacket.__name__, written_arguments(function)
        arguments = map_tensors(self.argument, given)
        if isinstance(arguments.get("self"), Tensor) and written:
            arguments["self"] = arguments["self"].clone()
        layout = _layout_of(given["self"]) if name.removesuffix("_") in _MAY_ONLY_RESHAPE else None
        result = run()
        if not (outputs := _tensors_in(result)):
            self.refuse(f"values leave torch through {name.strip('_')}, as for a decision in Python")
            return result
        if torch.Tag.inplace_view not in function.tags:
            # Other views of this memory no longer hold what their nodes do.
            self._current |= {_memory_of(part): {} for part in _tensors_in([given[key] for key in written])}
        first, parts = outputs[0], [part for part in leaves_of(arguments) if isinstance(part, Value)]
        is_lone_part = name in ("cat", "stack") and sum(part.numel() > 0 for part in given["tensors"]) == 1
        if written not in ([], ["self"]):
            name = f"{name} with {written[0]}="
        elif is_lone_part or (layout and layout == _layout_of(first)):
            name, function, arguments = "view", aten.view.default, {"self": parts[0]}
        elif written:
            name = name.removesuffix("_")
            function = getattr(getattr(aten, name, None), "default", function)
        # The call gets a blank in the output's place, since the tensor itself may yet be reshaped in place.
        _, shape, folds = astuple(Value.of(0, first.shape, self._images))
        blank = torch.empty((), dtype=first.dtype, device=first.device).expand(self._images, *shape)
        node = self._add(Call(name, function, arguments, blank, folds))
        for output in filter(Tensor.numel, outputs):
            self.follow(
                output, node if output is first else self._add(NoRuleError(f"{name}'s second output"))
            )
        return result

    def _one_by_one(self, name: str, pieces: list[Tensor], whole: Tensor, dim: int) -> list[Tensor]:
        """A rule has one output, so each piece of `whole` gets a call of its own."""
        if name == "unbind":
            return [self._on_call(aten.select.int, (whole, dim, place), {}) for place in range(len(pieces))]
        ends = pairwise(accumulate((piece.shape[dim] for piece in pieces), initial=0))
        return [self._on_call(aten.slice.Tensor, (whole, dim, *pair), {}) for pair in ends]

    def _transposed(self, function: Any, weight: Tensor, x: Tensor) -> Tensor:
        """`weight @ x`, as the product with the weight on the right that has a rule."""
        rows = self._on_call(aten.transpose.int, (x, -2, -1), {})
        columns = self._on_call(
            aten.transpose.int, (self._on_call(function, (rows, weight.mT), {}), -2, -1), {}
        )
        return self._on_call(aten.clone.default, (columns,), {"memory_format": torch.contiguous_format})

    def _without_dropout(self, name: str, args: Any) -> Any:
        """A training bounds the network as it will be used."""
        if name == "bernoulli_":
            return args[0].fill_(args[1] if len(args) > 1 else 0.5)
        return self._on_call(aten.clone.default, args[:1], {}), torch.ones_like(args[0], dtype=torch.bool)


def _layout_of(tensor: Tensor) -> tuple[int, list[tuple[int, int]]]:
    """Two views of one memory with equal layouts hold the same values in the same order."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return int(tensor.storage_offset()), [(size, stride) for size, stride in axes if size != 1]


def _tensors_in(nested: Any) -> list[Tensor]:
    return [part for part in leaves_of(nested) if isinstance(part, Tensor)]


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0
