"""Every private name of torch's that rbnas uses. Each has a test, which says what a new torch has changed.

The names are looked up when they are used, so that losing one stops only the feature that needs it.
"""

import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode


def leaves_of(nested: Any) -> list[Any]:
    """What nested tuples, lists, dicts and libraries' output classes hold."""
    return torch.utils._pytree.tree_leaves(nested)


def flattened(nested: Any) -> tuple[list[Any], Any]:
    """The leaves, and the structure that `unflattened` takes."""
    return torch.utils._pytree.tree_flatten(nested)


def unflattened(leaves: list[Any], structure: Any) -> Any:
    return torch.utils._pytree.tree_unflatten(leaves, structure)


def map_tensors(function: Callable[[Tensor], Any], nested: Any) -> Any:
    return torch.utils._pytree.tree_map_only(Tensor, function, nested)


def is_batch_norm(layer: nn.Module) -> "TypeGuard[nn.modules.batchnorm._BatchNorm]":
    return isinstance(layer, nn.modules.batchnorm._BatchNorm)


def is_batch_or_instance_norm(layer: nn.Module) -> bool:
    return isinstance(layer, nn.modules.batchnorm._NormBase)


def is_hooked(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or nn.modules.module._has_any_global_hook()
    )


def with_layout_versions(state: Mapping[str, Any], source: Mapping[str, Any]) -> OrderedDict[str, Any]:
    """`state`, with the notes of the state dict `source` in which quantised layers read their version."""
    noted = OrderedDict(state)
    noted._metadata = getattr(source, "_metadata", None)  # type: ignore[attr-defined]
    return noted


def lerp_all(tensors: list[Tensor], ends: list[Tensor], fraction: float) -> None:
    """`Tensor.lerp_` for each pair, in one call."""
    torch._foreach_lerp_(tensors, ends, fraction)


def add_all(tensors: list[Tensor], others: list[Tensor], factor: float = 1) -> None:
    """`Tensor.add_` for each pair, in one call."""
    torch._foreach_add_(tensors, others, alpha=factor)


def scale_all(tensors: list[Tensor], factor: Tensor | float) -> None:
    """`Tensor.mul_` for each tensor, in one call."""
    torch._foreach_mul_(tensors, factor)


def products(tensors: list[Tensor], factor: Tensor | float) -> list[Tensor]:
    """`Tensor.mul` for each tensor, in one call."""
    return list(torch._foreach_mul(tensors, factor))


def copy_all(tensors: list[Tensor], sources: list[Tensor]) -> None:
    """`Tensor.copy_` for each pair, in one call."""
    torch._foreach_copy_(tensors, sources)


def write_count(tensor: Tensor) -> int:
    """It rises whenever the tensor is changed in place."""
    return tensor._version


def saved(node: Any, name: str) -> Any:
    """What a node of autograd's graph has kept for the backward pass."""
    return getattr(node, f"_saved_{name}")


def all_saved(node: Any) -> list[Any]:
    """It raises RuntimeError if one of them was overwritten or freed."""
    return [getattr(node, name) for name in dir(node) if name.startswith(("_saved_", "saved_tensors"))]


def switches_autograd(function: Callable[..., Any]) -> bool:
    """Whether it is what `no_grad` and `enable_grad` call, as a `TorchFunctionMode` sees it."""
    return function is torch._C._set_grad_enabled


def function_mode_count() -> int:
    return torch._C._len_torch_function_stack()


def innermost_function_mode() -> object:
    return torch.overrides._get_current_function_mode()


def leave_function_mode() -> None:
    torch.overrides._pop_mode()


def forget_optimised_graphs(method: torch.ScriptMethod) -> None:
    method._debug_flush_compilation_cache()  # type: ignore[attr-defined]


def uncompiled() -> AbstractContextManager[object]:
    """Compiled code runs as it was written. Asking for that imports the compiler, which takes seconds."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def is_compiler_failure(error: Exception) -> bool:
    from torch._dynamo.exc import BackendCompilerFailed  # It takes a second to import.

    return isinstance(error, BackendCompilerFailed)


class Dispatching(TorchDispatchMode):
    """While it is entered, `on_call` sees each call of an ATen function, even from TorchScript."""

    def __init__(self, on_call: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self._on_call = on_call

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._on_call(func, args, kwargs or {})


def named_arguments(function: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """All those of an ATen function, with the defaults."""
    return {
        parameter.name: args[place]
        if place < len(args)
        else kwargs.get(parameter.name, parameter.default_value)
        for place, parameter in enumerate(function._schema.arguments)
    }


def written_arguments(function: Any) -> list[str]:
    """The names of the arguments that an ATen function changes."""
    return [one.name for one in function._schema.arguments if one.alias_info and one.alias_info.is_write]


def watched_class(on_call: Callable[[Callable[..., Any], Any, dict[str, Any]], Any]) -> type[Tensor]:
    """A class of tensors whose every use from Python, in any thread, goes through `on_call`."""

    class Watched(Tensor):
        @classmethod
        def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            with torch._C.DisableTorchFunctionSubclass():
                return on_call(func, args, kwargs or {})

    return Watched


def without_torch_functions() -> AbstractContextManager[object]:
    """Meanwhile no class of tensors, and no function mode, sees any call."""
    return torch._C.DisableTorchFunction()
