"""What a defense keeps and learns beside the network."""

from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from robustbench_nas.defenses.protocol import Defense
from robustbench_nas.runtime.torch_internals import leaves_of

Held = TypeVar("Held")


def state_of(defense: Defense) -> nn.Module:
    """What moves to the device and is checkpointed: a module itself, or the parts that an object learns."""
    if isinstance(defense, nn.Module):
        return defense
    state = nn.Module()
    for name, part in getattr(defense, "__dict__", {}).items():
        if isinstance(part, nn.Parameter) or (isinstance(part, nn.Module) and part.training):
            setattr(state, name, part)
    return state


def parameters_to_train(defense: Defense) -> list[nn.Parameter]:
    """Those that are not frozen, in a part in eval mode, or in an optimiser of the defense's own."""
    state = state_of(defense)
    # If the whole defense is in eval mode, the mode of a part says nothing.
    teachers = [part for part in state.modules() if state.training and not part.training]
    left = optimised_by(defense).union(*(teacher.parameters() for teacher in teachers))
    return [weight for weight in state.parameters() if weight.requires_grad and weight not in left]


def defense_state_dict(defense: Defense) -> dict[str, Any]:
    """The state of its modules, and of the optimisers and schedulers that it holds."""
    return {
        "modules": state_of(defense).state_dict(),
        "optimizers": [part.state_dict() for part in _steppers(defense)],
        "tensors": [weight.detach() for weight in _loose_tensors(defense)],
    }


def load_defense_state(defense: Defense, state: dict[str, Any]) -> None:
    state_of(defense).load_state_dict(state["modules"])
    for part, saved in zip(_steppers(defense), state["optimizers"], strict=False):
        part.load_state_dict(saved)
    for weight, saved in zip(_loose_tensors(defense), state["tensors"], strict=False):
        weight.detach().copy_(saved)


def _steppers(defense: Defense) -> list[Optimizer | LRScheduler]:
    return [*optimizers_of(defense), *_held_by(defense, LRScheduler)]


def _loose_tensors(defense: Defense) -> list[Tensor]:
    """The tensors that its own optimisers train, and that are no module's parameters."""
    known = set(state_of(defense).parameters())
    return [weight for own in optimizers_of(defense) for weight in weights_of(own) if weight not in known]


def optimizers_of(defense: Defense) -> list[Optimizer]:
    return _held_by(defense, Optimizer)


def _held_by(defense: Defense, kind: type[Held]) -> list[Held]:
    attributes = [getattr(owner, "__dict__", {}) for owner in (defense, *state_of(defense).modules())]
    return list(dict.fromkeys(value for value in leaves_of(attributes) if isinstance(value, kind)))


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def optimised_by(defense: Defense) -> set[Tensor]:
    return {weight for optimizer in optimizers_of(defense) for weight in weights_of(optimizer)}
