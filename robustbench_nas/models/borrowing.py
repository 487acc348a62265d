"""Borrowing a user's model, and giving it back as it was."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from copy import deepcopy
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from robustbench_nas.core.errors import InputError
from robustbench_nas.runtime.devices import device_of
from robustbench_nas.runtime.torch_internals import forget_optimised_graphs, leaves_of


@contextmanager
def borrowed(
    model: nn.Module, device: torch.device, *, float32: bool = True, frozen: bool = True
) -> Iterator[None]:
    """`model` in eval mode on `device`.

    It works on copies of its weights and buffers, because some models update them even in eval mode.
    """

    def placed(tensor: Tensor) -> Tensor:
        return tensor.to(device, torch.float32 if float32 and tensor.is_floating_point() else tensor.dtype)

    modules = all_modules(model)
    if any(isinstance(one, LazyModuleMixin) and one.has_uninitialized_params() for one in modules):
        raise InputError("The model has lazy layers without weights. Load its weights, or run it once.")
    with ExitStack() as undo:
        undo.enter_context(plain_checkpoints())
        _replace_inference_weights(modules, undo)
        weights = dict.fromkeys(weight for module in modules for weight in module.parameters(recurse=False))
        for weight in weights:
            undo.callback(_restore_weight, weight, weight.data, weight.grad, weight.requires_grad)
            weight.grad = None
            weight.data = placed(weight.data).clone()
        for module in modules:
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                undo.callback(setattr, module, name, buffer)
                setattr(module, name, placed(buffer).clone())
            # `Module.to` leaves a tensor behind if it is a plain attribute.
            for name, value in list(vars(module).items()):
                if isinstance(value, Tensor):
                    undo.callback(setattr, module, name, value)
                    setattr(module, name, placed(value).detach().clone())
        _unoptimised([module for module in modules if isinstance(module, torch.jit.ScriptModule)], undo)
        undo.callback(restore_modes, modes_of(model))
        set_eval_mode(model)
        for weight in weights:
            weight.requires_grad_(not frozen and weight.is_floating_point())
        yield


@contextmanager
def kept_as_it_is(model: nn.Module) -> Iterator[None]:
    """`model` gets its state and its modes back when the block ends.

    The state is taken and put back in train mode, since some layers merge their weights in eval mode.
    """
    modes, state = modes_of(model), deepcopy(model.train().state_dict())
    try:
        yield
    finally:
        model.train().load_state_dict(state)
        restore_modes(modes)


def frozen_copy(model: nn.Module) -> nn.Module:
    """A copy in eval mode, without the graphs that its tensors are part of. Else `model` itself."""
    with suppress(Exception), borrowed(model, device_of(model), float32=False, frozen=True):
        return deepcopy(model)
    return model


def plain_checkpoints() -> AbstractContextManager[object]:
    """Reentrant checkpointing refuses `autograd.grad`, which attacks use. The other kind gives the same."""

    def apply(function: Callable[..., Any], keeps_random_state: bool, *arguments: Any) -> Any:
        return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=keeps_random_state)

    return patch.object(CheckpointFunction, "apply", apply)


def _replace_inference_weights(modules: list[nn.Module], undo: ExitStack) -> None:
    """Autograd refuses a weight that was made in inference mode, whatever data it is given."""
    copies: dict[Tensor, nn.Parameter] = {}
    for module in modules:
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if weight.is_inference():
                undo.callback(setattr, module, name, weight)
                setattr(module, name, copies.setdefault(weight, nn.Parameter(weight.clone(), False)))


def _unoptimised(scripts: list[torch.jit.ScriptModule], undo: ExitStack) -> None:
    """TorchScript's optimiser merges operations, which hides them from the search for masked gradients."""
    undo.enter_context(torch.jit.optimized_execution(False))
    for script in scripts:
        if isinstance(forward := getattr(script, "forward", None), torch.ScriptMethod):
            forget_optimised_graphs(forward)
            undo.callback(forget_optimised_graphs, forward)


def _restore_weight(weight: Tensor, data: Tensor, gradient: Tensor | None, requires_grad: bool) -> None:
    weight.grad = None
    weight.data = data
    weight.requires_grad_(requires_grad).grad = gradient


def all_modules(model: nn.Module) -> list[nn.Module]:
    """Like `model.modules()`, and also those kept in plain lists and dicts. Parents come first."""
    return list(dict.fromkeys(module for root in _roots(model) for module in root.modules()))


def _roots(model: nn.Module) -> list[nn.Module]:
    """`model`, and the modules that it holds without having registered them."""
    roots, known = [model], set(model.modules())
    for root in roots:  # The list grows while the loop runs.
        for module in root.modules():
            own = (value for name, value in vars(module).items() if name not in BOOKKEEPING)
            for value in leaves_of(held) if (held := [one for one in own if _may_hold_modules(one)]) else ():
                if isinstance(value, nn.Module) and value not in known:
                    roots.append(value)
                    known.update(value.modules())
    return roots


def _may_hold_modules(value: Any) -> bool:
    """Most attributes are numbers or sizes, which it would take far longer to search."""
    parts = value if type(value) is tuple else (value,)
    return not all(part is None or isinstance(part, int | float | str) for part in parts)


BOOKKEEPING = frozenset(vars(nn.Module()))


def modes_of(model: nn.Module) -> dict[nn.Module, bool]:
    return {module: _is_training(module) for module in all_modules(model)}


def restore_modes(modes: dict[nn.Module, bool]) -> None:
    for module, training in modes.items():  # Parents come first, so each layer ends in its own mode.
        if _is_training(module) != training:
            _switch(module, training)


def set_eval_mode(model: nn.Module) -> None:
    """`model.eval()`, also where that raises, returns nothing or misses a part of the model."""
    for root in _roots(model):
        _switch(root, False)


def _is_training(module: nn.Module) -> bool:
    return getattr(module, "training", False)  # A frozen TorchScript module has no mode.


def _switch(model: nn.Module, training: bool) -> None:
    """Through the model's own methods where they work, since they may do more than set a flag."""
    try:
        with _standard_train([module for module in model.modules() if not _takes_a_mode(module)]):
            model.train(True) if training else model.eval()
    except Exception:
        for module in model.modules():
            if _is_training(module) != training:
                module.training = training


def _takes_a_mode(module: nn.Module) -> bool:
    """False for a `train` that is something else, such as a training loop, which `eval()` would start."""
    if getattr(module.train, "__func__", None) is nn.Module.train:
        return True
    return callable(module.train) and any(
        first.name == "mode" or isinstance(first.default, bool) or first.annotation in (bool, "bool")
        for first in list(inspect.signature(module.train).parameters.values())[:1]
    )


@contextmanager
def _standard_train(modules: list[nn.Module]) -> Iterator[None]:
    with ExitStack() as undo:
        for module in modules:
            attributes = vars(module)
            if "train" in attributes:
                undo.callback(attributes.update, train=attributes["train"])
            else:
                undo.callback(attributes.pop, "train")
            attributes["train"] = partial(nn.Module.train, module)
        yield
