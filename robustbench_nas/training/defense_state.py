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


class OwnOptimizers:
    """The state of the optimisers and schedulers that a defense holds, with the tensors that they train."""

    def __init__(self, defense: Defense) -> None:
        optimizers = optimizers_of(defense)
        self._parts: list[Optimizer | LRScheduler] = [*optimizers, *_held_by(defense, LRScheduler)]
        known = set(state_of(defense).parameters())
        self._loose = [weight for own in optimizers for weight in weights_of(own) if weight not in known]

    def state_dict(self) -> dict[str, Any]:
        return {
            "parts": [part.state_dict() for part in self._parts],
            "loose": [one.detach() for one in self._loose],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for part, saved in zip(self._parts, state["parts"], strict=False):
            part.load_state_dict(saved)
        for weight, saved in zip(self._loose, state["loose"], strict=False):
            weight.detach().copy_(saved)


def optimizers_of(defense: Defense) -> list[Optimizer]:
    return _held_by(defense, Optimizer)


def _held_by(defense: Defense, kind: type[Held]) -> list[Held]:
    attributes = [getattr(owner, "__dict__", {}) for owner in (defense, *state_of(defense).modules())]
    return list(dict.fromkeys(value for value in leaves_of(attributes) if isinstance(value, kind)))


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def optimised_by(defense: Defense) -> set[Tensor]:
    return {weight for optimizer in optimizers_of(defense) for weight in weights_of(optimizer)}
