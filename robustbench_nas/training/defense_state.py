"""What a defense keeps and learns beside the network."""

from torch import Tensor, nn
from torch.optim import Optimizer

from robustbench_nas.defenses.protocol import Defense
from robustbench_nas.models.traits import bears_marks_of_training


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
    """All but a teacher's, and those that the defense's own optimiser has."""
    state = state_of(defense)
    # If the whole defense is in eval mode, the mode of a part says nothing.
    teachers = [part for part in state.modules() if state.training and not part.training]
    teachers += filter(bears_marks_of_training, state.children())
    left = optimised_by(defense).union(*(teacher.parameters() for teacher in teachers))
    return [weight for weight in state.parameters() if weight.requires_grad and weight not in left]


def optimizers_of(defense: Defense) -> list[Optimizer]:
    owners = (defense, *state_of(defense).modules())
    attributes = (value for owner in owners for value in getattr(owner, "__dict__", {}).values())
    return list(dict.fromkeys(value for value in attributes if isinstance(value, Optimizer)))


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def optimised_by(defense: Defense) -> set[Tensor]:
    return {weight for optimizer in optimizers_of(defense) for weight in weights_of(optimizer)}
