"""Tracing a model into a program that holds for a batch of any size."""

import traceback
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from robustbench_nas.core.errors import InputError
from robustbench_nas.models.export.refusals import place_in, place_of_node


def traced(model: nn.Module, x: Tensor) -> ExportedProgram:
    guards = _Guards()
    with model.register_forward_pre_hook(guards.watch):
        try:
            # With a named dimension, torch refuses a trace that assumes anything about its size.
            program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},))
        except Exception as error:
            if not guards.places:
                raise
            raise InputError(
                f"What the model does depends on the size of its batch{guards.places[0]}. A file must do the "
                "same for every size. Pass the batch through whole, and write x.shape[0] for len(x)."
            ) from error
    for node in program.graph.nodes:
        # This call is all that a trace keeps of `x.data = ...`. A weight has had its turn before the trace.
        if "has_compatible_shallow_copy_type" in str(node.target) and node.args[0].op != "placeholder":
            raise InputError(
                f"torch cannot export an assignment to .data{place_of_node(node)}. Use the new tensor itself."
            )
    return program


class _Guards(list[Any]):
    """torch's list of what a trace assumes about sizes. This one notes the line that each came from."""

    def __init__(self) -> None:
        self.places: list[str] = []

    def watch(self, _: nn.Module, inputs: tuple[Any]) -> None:
        shapes = inputs[0].shape[0].node.shape_env
        self.extend(shapes.guards)
        shapes.guards = self

    def append(self, guard: Any) -> None:
        super().append(guard)
        self.places.append(place_in(traceback.extract_stack()))
