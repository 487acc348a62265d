"""Making a program that was traced on the CPU run rightly on the device of its images."""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from robustbench_nas.runtime.contiguous import KNOWN_FAULTS

aten = torch.ops.aten
_AT_RISK = {getattr(aten, call.__name__) for calls in KNOWN_FAULTS.values() for call in calls}


def make_portable(program: ExportedProgram) -> None:
    specs = program.graph_signature.input_specs
    constants = {spec.arg.name for spec in specs if spec.kind == InputKind.CONSTANT_TENSOR}
    for module in graphs_of(program):
        graph = module.graph
        # The images are the last input. A subgraph's inputs have been moved by its caller.
        inputs = [node for node in graph.find_nodes(op="placeholder") if _is_tensor(node)]
        for node in list(graph.nodes):
            is_constant = module is program.graph_module and node.name in constants
            if inputs and (is_constant or _is_made_from_nothing(node)):
                _move_to_device_of(inputs[-1], node)
            _forget_device(node)
            _avoid_channels_last(node)
        module.recompile()


def graphs_of(program: ExportedProgram) -> list[fx.GraphModule]:
    return [module for module in program.graph_module.modules() if isinstance(module, fx.GraphModule)]


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)


def _is_made_from_nothing(node: fx.Node) -> bool:
    """As by `arange` or `randn`. A call with several results is followed by a `getitem` for each."""
    call = node.all_input_nodes[0] if node.target is operator.getitem else node
    lists = (isinstance(given.meta.get("val"), Tensor | list | tuple) for given in call.all_input_nodes)
    return node.op == "call_function" and _is_tensor(node) and not any(lists)


def _move_to_device_of(anchor: fx.Node, node: fx.Node) -> None:
    """A file cannot hold a device as a value, so the tensor follows an empty one that is already there."""
    graph, users, value = node.graph, list(node.users), node.meta["val"]
    if not users:
        return
    with graph.inserting_before(min(users)):
        empty = graph.call_function(aten.new_empty.default, (anchor, [0]), {"dtype": value.dtype})
        moved = graph.call_function(aten.type_as.default, (node, empty))
    empty.meta["val"], moved.meta["val"] = value.new_empty(0), value
    for user in users:
        user.replace_input_with(node, moved)


def _forget_device(node: fx.Node) -> None:
    if node.target is aten.to.device:
        node.target, node.args = aten.to.dtype, (node.args[0], *node.args[2:])
    node.kwargs = {name: value for name, value in node.kwargs.items() if name != "device"}


def _avoid_channels_last(node: fx.Node) -> None:
    """The model's own guards act only on a GPU, so the trace has none of them."""
    if node.target is aten.view.default:  # It may have relied on the layout.
        node.target = aten.reshape.default
    if getattr(node.target, "overloadpacket", None) not in _AT_RISK:
        return
    for given in node.all_input_nodes:
        if _is_tensor(given) and given.meta["val"].dim() == 4:
            with node.graph.inserting_before(node):
                layout: dict[str, Any] = {"memory_format": torch.contiguous_format}
                plain = node.graph.call_function(aten.to.dtype_layout, (given,), layout)
            plain.meta["val"] = given.meta["val"]
            node.replace_input_with(given, plain)
