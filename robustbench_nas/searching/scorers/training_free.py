"""Scores that need no training. The two counts are the baselines that any other scorer has to beat."""

import torch
from torch import Tensor, nn

from robustbench_nas.attacks.losses import cross_entropy
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.models.cost import count_multiply_adds, count_parameters

_IMAGES = 64
_RECTIFIERS = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.SiLU, nn.GELU, nn.ELU, nn.Mish, nn.Softplus, nn.Hardswish)


def parameters(
    model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
) -> float:
    """The number of weights."""
    return count_parameters(model)


def multiply_adds(
    model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
) -> float:
    """The multiply-adds for one image."""
    return count_multiply_adds(model, tuple(x.shape[1:]))


def grad_norm(
    model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
) -> float:
    """The sum of the lengths of the weights' gradients on one batch (Abdelfattah et al. 2021)."""
    loss = cross_entropy(model.train()(x[:_IMAGES]), y[:_IMAGES]).mean()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return float(sum(part.norm() for part in torch.autograd.grad(loss, weights, materialize_grads=True)))


@torch.no_grad()
def naswot(model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator) -> float:
    """How unlike the images' patterns of active units are: the log determinant of Mellor et al. 2021."""
    agreements = []

    def note(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        active = (inputs[0] > 0).flatten(1).float()
        agreements.append((active @ active.T + (1 - active) @ (1 - active).T).cpu().double())

    hooks = [
        part.register_forward_pre_hook(note) for part in model.modules() if isinstance(part, _RECTIFIERS)
    ]
    model.train()(x[:_IMAGES])
    for hook in hooks:
        hook.remove()
    if not agreements:
        raise InputError("The scorer naswot needs networks whose activations are modules, such as nn.ReLU.")
    # Two images with one pattern would make the determinant 0. The identity gives each a unit of its own.
    kernel = torch.stack(agreements).sum(0)
    return float((kernel + torch.eye(len(kernel))).logdet())
