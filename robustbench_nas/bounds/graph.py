"""The calls by which a model turns an image into logits, as one run of it shows them."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from robustbench_nas.bounds import nonlinear_rules  # noqa: F401 (It registers its rules.)
from robustbench_nas.bounds.linear_rules import BatchNorm, Dense, Reshape
from robustbench_nas.bounds.rule import RULES, TRACED_IMAGES, Box, Call, NoRuleError, Rule, Value
from robustbench_nas.runtime.batches import filled
from robustbench_nas.runtime.torch_internals import Dispatching, leaves_of, map_tensors, named_arguments

_READ_ONLY_SHAPES = (
    "zeros_like",
    "ones_like",
    "full_like",
    "empty_like",
    "new_zeros",
    "new_ones",
    "new_full",
    "new_empty",
)
_KEEP_THE_ORDER = ("_softmax", "_log_softmax")
_LEAVE_TORCH = ("numpy", "tolist", "__array__", "__dlpack__")


@dataclass(frozen=True)
class Graph:
    """Node 0 is the image, and node i is what `rules[i - 1]` gives. The last has the logits."""

    rules: list[Rule]

    def intervals(self, image: Box, nodes: int | None = None) -> list[Box]:
        """Of the first so many nodes, without an allowance for rounding."""
        boxes = [image]
        for rule in self.rules[: None if nodes is None else nodes - 1]:
            boxes.append(rule.interval(*(boxes[value.node] for value in rule.inputs)))
        return boxes

    def margins(self, image: Box, y: Tensor) -> Box:
        """Each logit less the true class's. A last linear layer takes that difference into its weights."""
        last = self.rules[-1] if self.rules else None
        if not isinstance(last, Dense):
            middle, radius, _ = self.intervals(image)[-1]
            others = 1 - nn.functional.one_hot(y, middle.shape[1])
            return Box(
                middle - middle.gather(1, y[:, None]), (radius + radius.gather(1, y[:, None])) * others
            )
        middle, radius = (
            part.float() for part in self.intervals(image, len(self.rules))[last.inputs[0].node][:2]
        )
        weight = last.weight.float()
        logits = last.apply(middle, weight, None if last.bias is None else last.bias.float())
        return Box(
            logits - logits.gather(1, y[:, None]),
            ((weight - weight[y, None]).abs() @ radius[..., None])[..., 0],
        )


def trace(model: Callable[[Tensor], Tensor], x: Tensor, *, training: bool = False) -> Graph:
    """In `training`, the rules' weights keep their gradients, and batch norm may use its batch."""
    x = filled(x, TRACED_IMAGES)
    tracer = _Tracer(x, training)
    with _Exits(tracer), Dispatching(tracer.on_call):
        output = model(x)
    return tracer.graph_of(output)


class _Tracer:
    def __init__(self, x: Tensor, training: bool) -> None:
        self._training, self._steps = training, list[Rule | NoRuleError]()
        # The tensors are kept, so that no later one can have the same id or memory.
        self._kept, self._values = [x], {id(x): Value(0, tuple(x.shape[1:]))}
        self._memory = {_memory_of(x)}
        self._calls: list[tuple[str, Call] | NoRuleError] = []
        self._before_softmax: dict[int, Value] = {}
        self.refusal: NoRuleError | None = None

    def varies(self, tensor: Any) -> bool:
        return isinstance(tensor, Tensor) and _memory_of(tensor) in self._memory

    def on_call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = function.overloadpacket.__name__
        if torch.Tag.nondeterministic_seeded in function.tags and not self._training:
            self.refusal = self.refusal or NoRuleError(f"the random call {name}")
        if self._training and name in ("bernoulli_", "native_dropout"):
            return self._without_dropout(name, args)
        varies = any(map(self.varies, leaves_of((args, kwargs))))
        if not varies or name in _READ_ONLY_SHAPES:
            return function(*args, **kwargs)
        if name in ("split", "split_with_sizes"):
            return self._as_slices(function(*args, **kwargs), named_arguments(function, args, kwargs))
        # The length of what `nonzero` finds can steer Python without any further call.
        indices = [part for part in leaves_of(args[1:]) if self.varies(part) and part.dtype == torch.bool]
        if torch.Tag.dynamic_output_shape in function.tags and (name != "index" or indices):
            self.refusal = self.refusal or NoRuleError(f"{name}, whose size depends on the image")
        given = map_tensors(self._argument, named_arguments(function, args, kwargs))
        is_in_place = name.endswith("_")
        if is_in_place and isinstance(given.get("self"), Tensor):
            given["self"] = given["self"].clone()
        if "batch_norm" in name and given.get("training"):  # These few images must not move its statistics.
            args = (*args[:6], 0.0, *args[7:])
        result = function(*args, **kwargs)
        output = leaves_of(result)[0]
        if not isinstance(output, Tensor):
            self.refusal = self.refusal or NoRuleError("a decision in Python that depends on the image")
            return result
        plain = getattr(getattr(torch.ops.aten, name.removesuffix("_"), None), "default", function)
        call = Call(plain if is_in_place else function, given, output)
        if is_in_place:  # Other views of this memory no longer hold what their nodes do.
            for stale in (kept for kept in self._kept if _memory_of(kept) == _memory_of(output)):
                self._values.pop(id(stale), None)
        self._calls.append((name.removesuffix("_"), call))
        self._kept += [part for part in leaves_of(result) if isinstance(part, Tensor)]
        self._memory |= {
            _memory_of(part) for part in leaves_of(result) if isinstance(part, Tensor) and part.numel()
        }
        self._values[id(output)] = Value(len(self._calls), tuple(output.shape[1:]))
        return result

    def _as_slices(self, pieces: list[Tensor], given: dict[str, Any]) -> list[Tensor]:
        """A rule has one output."""
        whole, dim = given["self"], given["dim"]
        ends = pairwise(accumulate((piece.shape[dim] for piece in pieces), initial=0))
        return [self.on_call(torch.ops.aten.slice.Tensor, (whole, dim, *pair), {}) for pair in ends]

    def _without_dropout(self, name: str, args: Any) -> Any:
        """A training bounds the network as it will be used."""
        if name == "bernoulli_":
            return args[0].fill_(args[1] if len(args) > 1 else 0.5)
        return self.on_call(torch.ops.aten.clone.default, args[:1], {}), torch.ones_like(
            args[0], dtype=torch.bool
        )

    def _argument(self, tensor: Tensor) -> Tensor | Value:
        if not self.varies(tensor):
            return tensor if self._training else tensor.clone()
        if id(tensor) not in self._values:
            self._calls.append(NoRuleError("a call's second output, or a tensor changed through a view"))
            return Value(len(self._calls), tuple(tensor.shape[1:]))
        return self._values[id(tensor)]

    def _step(self, name: str, call: Call) -> Rule | NoRuleError:
        """A call without a rule does no harm unless the logits depend on it."""
        values = [value for value in leaves_of(call.arguments) if isinstance(value, Value)]
        earlier = [self._steps[value.node - 1] for value in values if value.node]
        if name in _KEEP_THE_ORDER and call.arguments["dim"] in (1, -1):
            self._before_softmax[len(self._steps) + 1] = values[0]
        is_a_copy = RULES.get(name) is Reshape and values and values[0].shape == call.output.shape[1:]
        if is_a_copy and values[0].node in self._before_softmax:
            self._before_softmax[len(self._steps) + 1] = self._before_softmax[values[0].node]
        if RULES.get(name) is Reshape and earlier and isinstance(earlier[0], _Unbatched):
            call, earlier = call._replace(arguments={"self": earlier[0].source}), []
        if refusal := next((step for step in earlier if isinstance(step, NoRuleError)), None):
            return NoRuleError(refusal.what)
        try:
            if name not in RULES:
                raise NoRuleError(name.strip("_"))
            if call.output.shape[:1] != (TRACED_IMAGES,):
                raise (
                    _Unbatched(name, call.value("self"))
                    if RULES[name] is Reshape
                    else NoRuleError(f"{name} across the batch")
                )
            rule = RULES[name](call)
        except NoRuleError as error:
            return error
        if not self._training and call.output.dtype != torch.float32:
            return NoRuleError(f"arithmetic in {call.output.dtype}")
        if not self._training and isinstance(rule, BatchNorm) and rule.is_training:
            return NoRuleError("a norm that takes its statistics from its input")
        return rule

    def graph_of(self, output: Tensor) -> Graph:
        if self.refusal or not self.varies(output):
            raise self.refusal or NoRuleError("an output that comes from outside torch, or ignores the image")
        value = self._argument(output)
        assert isinstance(value, Value)
        # Rules are made only now, since autograd sees nothing of what happens inside a call.
        for made in self._calls:
            self._steps.append(made if isinstance(made, NoRuleError) else self._step(*made))
        node = self._before_softmax.get(value.node, value).node
        while (
            node
            and isinstance(step := self._steps[node - 1], Reshape)
            and step.inputs[0].shape == value.shape
        ):
            node = step.inputs[0].node
        needed, rules = {node}, {}
        for place in range(node, 0, -1):
            if place in needed:
                if isinstance(step := self._steps[place - 1], NoRuleError):
                    raise step
                rules[place] = step
                needed |= {source.node for source in step.inputs}
        numbers = {place: number for number, place in enumerate(sorted(needed))}
        for rule in rules.values():
            rule.inputs = [Value(numbers[source.node], source.shape) for source in rule.inputs]
        return Graph(list(rules.values())[::-1])


class _Unbatched(NoRuleError):
    """A reshaping that mixes the images. It is harmless if the next one parts them again."""

    def __init__(self, name: str, source: Value) -> None:
        super().__init__(f"{name} across the batch")
        self.source = source


class _Exits(TorchFunctionMode):
    """Values can also leave torch by ways that no ATen function shows."""

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _LEAVE_TORCH and self._tracer.varies(args[0]):
            self._tracer.refusal = NoRuleError(f"{name}, by which values leave torch")
        return func(*args, **(kwargs or {}))


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0
