"""Recording the calls of one run of a model. A run from which anything escapes the record is refused."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import astuple
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robustbench_nas.bounds.escapes import READS_NO_VALUES, PythonReads, tensors_in, within_python
from robustbench_nas.bounds.rule import RULES, Call, NoBoundsError, NoRuleError, Value
from robustbench_nas.runtime.torch_internals import (
    Dispatching,
    leaves_of,
    map_tensors,
    named_arguments,
    uncompiled,
    without_torch_functions,
    written_arguments,
)

aten = torch.ops.aten
_MAKES_A_CONSTANT = {
    *("zeros_like", "ones_like", "full_like", "empty_like"),
    *("new_zeros", "new_ones", "new_full", "new_empty"),
}
_MAY_ONLY_RESHAPE = {"as_strided", "expand", "permute", "select", "slice", "t", "transpose"}


class Recording(NamedTuple):
    """Node 0 is the image, and node i is what `calls[i - 1]` gives."""

    calls: list[Call | NoBoundsError]
    """An error stands for a tensor that no recorded call explains. It matters only if the logits use it."""
    output: Value
    tensors: list[Tensor]
    """Those that depended on the image. The model may have kept some for its next call."""


def record(
    model: Callable[[Tensor], Tensor], x: Tensor, *, training: bool, kept: Sequence[Tensor] = ()
) -> Recording:
    """Run `model` on a copy of `x`. Its logits may not depend on the tensors `kept` from an earlier run.

    In `training`, the constants of the calls keep their gradients.
    """
    recorder = _Recorder(len(x), training, kept)
    x, doors = recorder.follow(x.clone(), node=0), nullcontext() if training else within_python(recorder)
    try:
        with uncompiled(), doors, PythonReads(recorder), Dispatching(recorder.on_call):
            output = model(x)
    except Exception as error:
        if recorder.refusal:
            raise recorder.refusal from error
        raise
    if not recorder.varies(output):
        recorder.refuse("its output comes from outside torch, or ignores the image")
    value = recorder.argument(output)
    if recorder.refusal:
        raise recorder.refusal
    assert isinstance(value, Value)
    return Recording(recorder.calls, value, [known.tensor for known in recorder.followed])


def same_values(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool(((first == second) | first.isnan() & second.isnan()).all())


class _Followed(NamedTuple):
    tensor: Tensor
    """It is kept, so that no later tensor can have its id or its memory."""
    value: Value
    copy: Tensor | None


class _Recorder:
    """It follows memory, so that it knows every tensor that depends on the image, however it was made."""

    def __init__(self, images: int, training: bool, kept: Sequence[Tensor]) -> None:
        self._images, self._training = images, training
        self._current: dict[int, dict[int, _Followed]] = {}
        """By memory and id, the tensors that still hold what their nodes do."""
        self._unknown: dict[int, NoBoundsError] = {}
        """By memory, why no node stands for any other tensor on it."""
        self.followed: list[_Followed] = []
        self.used: list[int] = []
        self.source = ""
        self.calls: list[Call | NoBoundsError] = []
        self.refusal: NoBoundsError | None = None
        for tensor in filter(Tensor.numel, kept):
            self._forget(tensor, NoBoundsError("it uses a tensor that it kept from the call before"))

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or NoBoundsError(reason)

    def varies(self, tensor: Any) -> bool:
        if not isinstance(tensor, Tensor):
            return False
        with without_torch_functions():
            return self._memory_of(tensor) in self._current and tensor.numel() > 0

    def _memory_of(self, tensor: Tensor) -> int:
        if tensor.layout != torch.strided:
            return 0
        storage = torch.func.debug_unwrap(tensor).untyped_storage()
        address = storage.data_ptr()
        if not storage.resizable():  # Memory that was lent, as by DLPack, may begin inside that of another.
            for known in self.followed:
                owner = known.tensor.untyped_storage() if known.tensor.layout == torch.strided else storage
                if 0 < address - owner.data_ptr() < owner.nbytes():
                    return owner.data_ptr()
        return address

    def follow(self, tensor: Tensor, node: int) -> Tensor:
        value = Value.of(node, tensor.shape, self._images)
        self.followed.append(_Followed(tensor, value, None if self._training else tensor.clone()))
        self._current.setdefault(self._memory_of(tensor), {})[id(tensor)] = self.followed[-1]
        return tensor

    def _forget(self, tensor: Tensor, cause: NoBoundsError) -> None:
        """No tensor on this memory holds what its node does any more."""
        memory = self._memory_of(tensor)
        self._current[memory], self._unknown[memory] = {}, cause

    def argument(self, tensor: Tensor) -> Tensor | Value:
        if not self.varies(tensor):
            return tensor if self._training else _dense(tensor).clone()
        self.used.append(id(tensor))
        if (known := self._current[memory := self._memory_of(tensor)].get(id(tensor))) is None:
            cause = self._unknown.get(memory) or NoRuleError("a tensor that is made on the memory of another")
            return Value.of(self._add(cause), tensor.shape, self._images)
        if known.copy is not None and not same_values(_dense(tensor), _dense(known.copy)):
            self.refuse("a tensor is changed outside torch")
        return known.value

    def _add(self, call: Call | NoBoundsError) -> int:
        self.calls.append(call)
        return len(self.calls)

    def on_call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with without_torch_functions():
            return self._on_call(function, args, kwargs)

    def _on_call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, given = function.overloadpacket.__name__, named_arguments(function, args, kwargs)
        if self._training and name in ("bernoulli_", "native_dropout"):
            return self._without_dropout(name, args)
        if (
            name in _MAKES_A_CONSTANT
            or name in READS_NO_VALUES
            or not any(map(self.varies, tensors_in(given)))
        ):
            # Attention has this tag whether it drops anything or not.
            is_random = torch.Tag.nondeterministic_seeded in function.tags and given.get("dropout_p", 1)
            if is_random and not self._training:
                self.refuse(f"it is random, since it calls {name}")
            return function(*args, **kwargs)
        if function.namespace != "aten":
            self.refuse(f"there is no rule for {function}")
        elif name in ("split", "split_with_sizes", "unbind"):
            return self._one_by_one(name, function(*args, **kwargs), given["self"], given["dim"])
        elif name in ("mm", "bmm", "mv") and not self.varies(args[0]):
            return self._from_the_left(*args)
        elif (
            name == "_sparse_addmm" and (given["beta"], given["alpha"]) == (0, 1) and not self.varies(args[1])
        ):
            return self._from_the_left(*args[1:])
        elif name == "mv":
            return self._on_call(aten.squeeze.dim, (self._linear(*args), 1), {})
        elif name.removesuffix("_") not in RULES and not self._training:
            with Dispatching(self.on_call):  # In inference mode, torch leaves it to us to take a call apart.
                if (result := function.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        # The length of what `nonzero` finds can steer Python without any further call.
        masks = [part for part in tensors_in(args[1:]) if self.varies(part) and part.dtype == torch.bool]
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
        if not (outputs := tensors_in(result)):
            self.refuse(f"values leave torch through {name.strip('_')}, as for a decision in Python")
            return result
        if torch.Tag.inplace_view not in function.tags:
            for part in tensors_in([given[key] for key in written]) if written else ():
                self._forget(part, NoRuleError(f"{self.source or name}, which writes through a view"))
                if not (self._training or part.untyped_storage().resizable()):
                    self.refuse("values leave torch through memory that it shares, as with NumPy")
        first, parts = outputs[0], [part for part in leaves_of(arguments) if isinstance(part, Value)]
        is_lone_part = name in ("cat", "stack") and sum(part.numel() > 0 for part in given["tensors"]) == 1
        if written not in ([], ["self"]):
            name = f"{name} with {written[0]}="
        elif is_lone_part or (layout and layout == _layout_of(first)):
            name, function, arguments = "view", aten.view.default, {"self": parts[0]}
        elif layout and first.dim() == 2 and name in ("permute", "t", "transpose"):
            name, function, arguments = "t", aten.t.default, {"self": parts[0]}
        elif written:
            name, overload = name.removesuffix("_"), function.__name__.partition(".")[2]
            function = getattr(getattr(aten, name, None), overload, function)
        # The call gets a blank in the output's place, since the tensor itself may yet be reshaped in place.
        _, shape, folds = astuple(Value.of(0, first.shape, self._images))
        blank = torch.empty((), dtype=first.dtype, device=first.device).expand(self._images, *shape)
        node = self._add(Call(name, function, arguments, blank, folds, self.source))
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

    def _from_the_left(self, weight: Tensor, x: Tensor) -> Tensor:
        """`weight @ x`, as a linear layer on the columns of `x`."""
        if x.dim() == 1:
            row = self._on_call(aten.unsqueeze.default, (x, 0), {})
            return self._on_call(aten.squeeze.dim, (self._linear(row, weight), 0), {})
        rows = self._on_call(aten.transpose.int, (x, -2, -1), {})
        columns = self._on_call(aten.transpose.int, (self._linear(rows, weight), -2, -1), {})
        return self._on_call(aten.clone.default, (columns,), {"memory_format": torch.contiguous_format})

    def _linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """The record gets the very `weight`, since what is made from it in here has no gradient."""
        given = {"input": x, "weight": weight, "bias": None}
        return self._recorded(aten.linear.default, given, lambda: x @ torch.atleast_2d(_dense(weight)).mT)

    def _without_dropout(self, name: str, args: Any) -> Any:
        """A training bounds the network as it will be used."""
        if name == "bernoulli_":
            return args[0].fill_(args[1] if len(args) > 1 else 0.5)
        return self._on_call(aten.clone.default, args[:1], {}), torch.ones_like(args[0], dtype=torch.bool)


def _layout_of(tensor: Tensor) -> tuple[int, list[tuple[int, int]]]:
    """Two views of one memory with equal layouts hold the same values in the same order."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return int(tensor.storage_offset()), [(size, stride) for size, stride in axes if size != 1]


def _dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.layout == torch.strided else tensor.to_dense()
