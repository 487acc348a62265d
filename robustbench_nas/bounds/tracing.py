"""Turning the recorded calls of a model into a graph of rules."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from robustbench_nas.bounds.escapes import refuse_other_threads, tensors_in
from robustbench_nas.bounds.graph import Graph
from robustbench_nas.bounds.linear_rules import Dense, Reshape
from robustbench_nas.bounds.nonlinear_rules import CURVES
from robustbench_nas.bounds.recording import Recording, record, same_values
from robustbench_nas.bounds.rule import (
    RULES,
    Call,
    NoBoundsError,
    NoRuleError,
    Rule,
    Value,
    failing_as_no_bounds,
)
from robustbench_nas.runtime.batches import filled
from robustbench_nas.runtime.torch_internals import flattened, leaves_of, map_tensors

TRACED_IMAGES = 3
_KEEPS_THE_ORDER = ("_softmax", "_log_softmax")
_POINTWISE = {*CURVES, "relu", "add", "sub", "rsub", "mul", "div", "neg", "clone", "detach", "_to_copy"}
_OWN_STATISTICS = "a norm that takes its statistics from its input"


@failing_as_no_bounds()
def trace(model: Callable[[Tensor], Tensor], x: Tensor, images: int = TRACED_IMAGES) -> Graph:
    """The graph of `model`, which is called with so many `images`. It must make the same calls for noise."""
    x = filled(x, images)
    noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(0)).to(x)
    calls = _needed_calls(first := record(model, x, training=False), training=False)
    for call in calls.values():
        if call.output.dtype != torch.float32:
            raise NoBoundsError(f"it computes in {call.output.dtype}, and proofs are for float32")
        if call.arguments.get("training"):
            raise _no_rule(_OWN_STATISTICS, call)
    # Slopes are tuned by autograd, which refuses a constant that was made in inference mode.
    graph = _graph_of({node: _with_plain_constants(call) for node, call in calls.items()})
    again = _needed_calls(record(model, noise, training=False, kept=first.tensors), training=False)
    if len(calls) != len(again) or not all(map(_are_alike, calls.values(), again.values())):
        raise NoBoundsError(
            "its calls differ from run to run: it is random, has a state, or computes outside torch"
        )
    refuse_other_threads(model, x)
    return graph


@failing_as_no_bounds()
def trace_for_training(model: Callable[[Tensor], Tensor], x: Tensor) -> Graph:
    """The rules' weights keep their gradients, and batch norm may use its batch. No proof rests on this."""
    return _graph_of(_needed_calls(record(model, filled(x, TRACED_IMAGES), training=True), training=True))


def _needed_calls(recording: Recording, *, training: bool) -> dict[int, Call]:
    """The calls that the logits depend on, by their nodes and in order. The others need no rules."""
    needed, found = {_logits_in(recording, training)}, {}
    for node in range(max(needed), 0, -1):
        if node in needed:
            if isinstance(call := recording.calls[node - 1], Call):
                call = _past_reshapes(call, recording)
                needed |= {value.node for value in _values_in(call)}
            found[node] = call
    calls = {node: call for node, call in reversed(found.items()) if isinstance(call, Call)}
    # What follows such a call tends to fail too, for a reason that would mislead.
    names = [call.name for call in calls.values() if call.name not in RULES and call.name != "t"]
    if unknown := dict.fromkeys(name.strip("_") for name in names):
        raise NoRuleError(", ".join(unknown))
    if error := next((error for error in found.values() if isinstance(error, NoBoundsError)), None):
        raise error
    return _with_images_in_rows(calls)


def _logits_in(recording: Recording, training: bool) -> int:
    """The output's node, or the one before last copies and one softmax, which change no answer."""
    value, is_squashed = recording.output, False
    while value.node and isinstance(call := recording.calls[value.node - 1], Call):
        source = call.arguments.get("self")
        if not isinstance(source, Value) or source.shape != value.shape:
            break
        if not training and call.output.dtype != torch.float32:  # Its rounding can make two classes equal.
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


def _with_images_in_rows(calls: dict[int, Call]) -> dict[int, Call]:
    """A matrix that was transposed, as in `(W @ x.T).T`, is followed as it was before."""
    turned: dict[int, tuple[Value, Call]] = {}
    found = dict(calls)

    def unturned(part: Any) -> Any:
        if isinstance(part, Value):
            return turned[part.node][0]
        return torch.atleast_2d(part).t() if isinstance(part, Tensor) and part.dim() else part

    for node, call in calls.items():
        values = _values_in(call)
        known = [turned[value.node] for value in values if value.node in turned]
        if call.name == "t" and known:
            found[node] = call._replace(name="view", arguments={"self": known[0][0]})
        elif call.name == "t":
            (value,) = values
            output = call.output.new_empty(()).expand(len(call.output), *value.shape)
            found[node] = call._replace(name="view", output=output, folds=value.folds)
            turned[node] = replace(value, node=node), found[node]
        elif known:
            value, like = known[0]
            is_matrix = all(part.dim() <= 2 for part in tensors_in(call.arguments))
            if call.name not in _POINTWISE or len(known) < len(values) or not is_matrix:
                raise _no_rule(f"{call.name.strip('_')} across the batch", call)
            arguments = {key: unturned(part) for key, part in call.arguments.items()}
            found[node] = call._replace(
                arguments=arguments, output=like.output.to(call.output), folds=like.folds
            )
            turned[node] = replace(value, node=node), found[node]
    if max(calls, default=0) in turned:
        raise NoRuleError("a transposition across the batch")
    return found


def _graph_of(calls: dict[int, Call]) -> Graph:
    """Rules are made after the run, since autograd sees nothing of what happens inside a call."""
    numbers = {node: number for number, node in enumerate([0, *calls])}
    rules = [_rule_of(call) for call in calls.values()]
    for rule in rules:
        rule.inputs = [replace(value, node=numbers[value.node]) for value in rule.inputs]
    return Graph(rules)


def _rule_of(call: Call) -> Rule:
    maker, folds = RULES[call.name], {call.folds, *(value.folds for value in _values_in(call))}
    is_folded = maker not in (Reshape, Dense) and folds != {1}
    if is_folded and (len(folds) > 1 or not _works_on_rows(call)):
        is_own = call.arguments.get("training")
        raise _no_rule(_OWN_STATISTICS if is_own else f"{call.name.strip('_')} across the batch", call)
    try:
        return maker(call)
    except NoRuleError as error:
        raise _no_rule(error.what, call) from None


def _no_rule(what: str, call: Call) -> NoRuleError:
    is_news = call.source and not call.source.startswith("_") and call.source not in what
    return NoRuleError(f"{what}, in {call.source}" if is_news else what)


def _works_on_rows(call: Call) -> bool:
    """Whether it treats all rows of its first dimension alike, so that an image may have several."""
    if call.name not in _POINTWISE:
        return False
    rank, constants = call.output.dim() - 1, tensors_in(call.arguments)
    if call.folds:
        return all(part.dim() < rank or len(part) == 1 for part in constants)
    # A row that holds several images must be treated alike all along.
    is_whole = all(value.shape == call.output.shape[1:] for value in _values_in(call))
    return is_whole and all(part.numel() == 1 and part.dim() <= rank + 1 for part in constants)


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
