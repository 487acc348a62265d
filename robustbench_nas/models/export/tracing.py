"""Tracing a model into a program that holds for a batch of any size."""

import traceback
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from robustbench_nas.core.errors import InputError
from robustbench_nas.models.export.hidden_steps import hidden_step
from robustbench_nas.models.export.refusals import place_in


def traced(model: nn.Module, x: Tensor) -> ExportedProgram:
    guards, suspect = _Guards(), hidden_step(model, x)
    with model.register_forward_pre_hook(guards.watch):
        try:
            # With a named dimension, torch refuses a trace that assumes anything about its size.
            program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},))
        except Exception as error:
            # An error that one of the model's own lines has raised explains itself.
            if suspect and not (guards.places or place_in(traceback.extract_tb(error.__traceback__))):
                raise InputError(suspect) from error
            if not guards.places:
                raise
            raise InputError(
                f"What the model does depends on the size of its batch{guards.places[0]}. A file must do the "
                "same for every size. Pass the batch through whole, and write x.shape[0] for len(x)."
            ) from error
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
