"""Turning the recorded calls of a model into a graph of rules."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from robustbench_nas.bounds import nonlinear_rules  # noqa: F401 (It registers its rules.)
from robustbench_nas.bounds.graph import Graph
from robustbench_nas.bounds.linear_rules import BatchNorm, Reshape
from robustbench_nas.bounds.recording import Recording, record, same_values
from robustbench_nas.bounds.rule import RULES, Call, NoBoundsError, NoRuleError, Rule, Value
from robustbench_nas.runtime.batches import filled
from robustbench_nas.runtime.torch_internals import flattened, leaves_of, map_tensors

TRACED_IMAGES = 3
_KEEPS_THE_ORDER = ("_softmax", "_log_softmax")


def trace(model: Callable[[Tensor], Tensor], x: Tensor, images: int = TRACED_IMAGES) -> Graph:
    """The graph of `model`, which is called with so many `images`. It must make the same calls for noise."""
    x = filled(x, images)
    noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(0)).to(x)
    calls, again = (_needed_calls(record(model, batch, training=False)) for batch in (x, noise))
    for call in calls.values():
        if call.output.dtype != torch.float32:
            raise NoBoundsError(f"it computes in {call.output.dtype}, and proofs are for float32")
    # Slopes are tuned by autograd, which refuses a constant that was made in inference mode.
    graph = _graph_of({node: _with_plain_constants(call) for node, call in calls.items()})
    if any(isinstance(rule, BatchNorm) and rule.is_training for rule in graph.rules):
        raise NoRuleError("a norm that takes its statistics from its input")
    if len(calls) != len(again) or not all(map(_are_alike, calls.values(), again.values())):
        raise NoBoundsError("its calls differ from run to run: it is random, or computes outside torch")
    return graph


def trace_for_training(model: Callable[[Tensor], Tensor], x: Tensor) -> Graph:
    """The rules' weights keep their gradients, and batch norm may use its batch. No proof rests on this."""
    return _graph_of(_needed_calls(record(model, filled(x, TRACED_IMAGES), training=True)))


def _needed_calls(recording: Recording) -> dict[int, Call]:
    """The calls that the logits depend on, by their nodes and in order. The others need no rules."""
    needed, found = {_logits_in(recording)}, {}
    for node in range(max(needed), 0, -1):
        if node in needed:
            if isinstance(call := recording.calls[node - 1], Call):
                call = _past_reshapes(call, recording)
                needed |= {value.node for value in _values_in(call)}
            found[node] = call
    calls = {node: call for node, call in reversed(found.items()) if isinstance(call, Call)}
    # What follows such a call tends to fail too, for a reason that would mislead.
    if unknown := dict.fromkeys(call.name.strip("_") for call in calls.values() if call.name not in RULES):
        raise NoRuleError(", ".join(unknown))
    if error := next((error for error in found.values() if isinstance(error, NoBoundsError)), None):
        raise error
    return calls


def _logits_in(recording: Recording) -> int:
    """The output's node, or the one before last copies and one softmax, which change no answer."""
    value, is_squashed = recording.output, False
    while value.node and isinstance(call := recording.calls[value.node - 1], Call):
        source = call.arguments.get("self")
        if not isinstance(source, Value) or source.shape != value.shape or call.output.dtype != torch.float32:
            break
        if call.name in _KEEPS_THE_ORDER and call.arguments["dim"] in (1, -1) and call.folds == 1:
            if is_squashed:
                break
            is_squashed = True
        elif RULES.get(call.name) is not Reshape:
            break
        value = source
    return value.node


def _past_reshapes(call: Call, recording: Recording) -> Call:
    """A reshape skips one before it that hid the batch, so that a copy through `flatten` keeps its places."""
    while RULES.get(call.name) is Reshape and (source := call.arguments["self"]).folds != 1:
        earlier = recording.calls[source.node - 1]
        if not isinstance(earlier, Call) or RULES.get(earlier.name) is not Reshape:
            break
        if earlier.output.dtype != call.output.dtype:
            break
        call = call._replace(arguments=call.arguments | {"self": earlier.arguments["self"]})
    return call


def _graph_of(calls: dict[int, Call]) -> Graph:
    """Rules are made after the run, since autograd sees nothing of what happens inside a call."""
    numbers = {node: number for number, node in enumerate([0, *calls])}
    rules = [_rule_of(call) for call in calls.values()]
    for rule in rules:
        rule.inputs = [replace(value, node=numbers[value.node]) for value in rule.inputs]
    return Graph(rules)


def _rule_of(call: Call) -> Rule:
    maker, folds = RULES[call.name], {call.folds, *(value.folds for value in _values_in(call))}
    is_folded = maker is not Reshape and folds != {1}
    if is_folded and (len(folds) > 1 or 0 in folds or not _works_on_rows(call)):
        raise NoRuleError(f"{call.name.strip('_')} across the batch")
    return maker(call)


def _works_on_rows(call: Call) -> bool:
    """Whether it treats all rows of its first dimension alike, so that an image may have several."""
    if call.name in ("addmm", "mm", "bmm", "linear"):
        return True
    rank = call.output.dim() - 1
    constants = [part for part in leaves_of(call.arguments) if isinstance(part, Tensor)]
    is_pointwise = torch.Tag.pointwise in call.function.tags
    return is_pointwise and all(part.dim() < rank or len(part) == 1 for part in constants)


def _values_in(call: Call) -> list[Value]:
    return [part for part in leaves_of(call.arguments) if isinstance(part, Value)]


def _with_plain_constants(call: Call) -> Call:
    arguments = map_tensors(lambda part: part.clone() if part.is_inference() else part, call.arguments)
    return call._replace(arguments=arguments)


def _are_alike(first: Call, second: Call) -> bool:
    def are_equal(one: Any, other: Any) -> bool:
        if isinstance(one, Tensor) or isinstance(other, Tensor):
            return type(one) is type(other) and same_values(one, other)
        return one == other

    (ones, layout), (others, other_layout) = flattened(first.arguments), flattened(second.arguments)
    return first.function == second.function and layout == other_layout and all(map(are_equal, ones, others))
