"""What a defense keeps and learns beside the network."""

from torch import nn
from torch.optim import Optimizer

from robustbench_nas.defenses.protocol import Defense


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
    """All but those that its own optimiser has, and those of a part in eval mode, such as a teacher."""
    modules = list(state_of(defense).modules())
    attributes = [value for owner in (defense, *modules) for value in getattr(owner, "__dict__", {}).values()]
    groups = [group for value in attributes if isinstance(value, Optimizer) for group in value.param_groups]
    taken = {weight for group in groups for weight in group["params"]}
    weights = (weight for module in modules if module.training for weight in module.parameters(recurse=False))
    return [weight for weight in dict.fromkeys(weights) if weight.requires_grad and weight not in taken]
