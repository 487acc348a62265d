"""Borrowing a user's model, and giving it back as it was."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial

import torch
from torch import Tensor, nn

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
    weights = dict.fromkeys(weight for module in modules for weight in module.parameters(recurse=False))
    with ExitStack() as undo:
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
                if isinstance(value, Tensor) and (moved := placed(value)) is not value:
                    undo.callback(setattr, module, name, value)
                    setattr(module, name, moved)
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
            held = [value for name, value in vars(module).items() if name not in _BOOKKEEPING]
            for value in leaves_of(held):
                if isinstance(value, nn.Module) and value not in known:
                    roots.append(value)
                    known.update(value.modules())
    return roots


_BOOKKEEPING = frozenset(vars(nn.Module()))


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
