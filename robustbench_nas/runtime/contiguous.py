"""Keeping chosen torch functions away from the channels-last layout, in which some GPU kernels are wrong."""

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only


class ContiguousInputs(TorchFunctionMode):
    """While this is entered, the given functions get their images in torch's default layout."""

    def __init__(self, functions: Collection[Callable[..., Any]]) -> None:
        super().__init__()
        self.functions = functions

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self.functions:
            args, kwargs = tree_map_only(Tensor, _contiguous, (args, kwargs))
        return func(*args, **(kwargs or {}))


def _contiguous(tensor: Tensor) -> Tensor:
    # A batch norm's running statistics are written in place, so only images and kernels may be copied.
    return tensor.contiguous() if tensor.dim() == 4 and not tensor.is_cpu else tensor
