"""Finding the steps of a model that torch's exporter would drop, or would fail on without naming them."""

import traceback
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from robustbench_nas.core.errors import InputError
from robustbench_nas.models.borrowing import all_modules
from robustbench_nas.models.export.refusals import place_in
from robustbench_nas.models.state import own_values


def hidden_step(model: nn.Module, x: Tensor) -> str:
    """What to blame if the export fails, if anything. A step that a trace would drop is refused at once."""
    modules = all_modules(model)
    own = [value for one in modules for value in (*one.parameters(recurse=False), *own_values(one).values())]
    with torch.no_grad(), _DataUses(own) as uses:
        model(x)
    if uses.assigned:
        raise InputError(
            f"torch cannot export an assignment to .data{uses.assigned[0]}. Use the new tensor itself."
        )
    if any(isinstance(module, torch.jit.ScriptModule) for module in modules):
        return "torch cannot export a model in TorchScript. Export the module that it was made from."
    if uses.read:
        return f"torch cannot export a use of .data{uses.read[0]}. Use .detach() in its place."
    return ""


class _DataUses(TorchFunctionMode):
    """It notes the model's lines that use `.data`."""

    def __init__(self, own: list[Any]) -> None:
        super().__init__()
        self._own = own
        self.read: list[str] = []
        self.assigned: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is Tensor.data:
            place = place_in(traceback.extract_stack())
            # An assignment to a weight has had its effect before the trace.
            is_dropped = func.__name__ == "__set__" and not any(args[0] is value for value in self._own)
            (self.assigned if is_dropped else self.read).append(place)
        return func(*args, **(kwargs or {}))
