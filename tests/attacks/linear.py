"""Linear models, whose worst case has a closed form."""

from types import SimpleNamespace

import torch
from torch import nn

from robustbench_nas.attacks.randomness import ImageGenerator


def linear_problem(classes, count=60, shape=(1, 6, 6), seed=0):
    """A random linear model, and images that it classifies correctly. Many pixels are 0 or 1."""
    generator = torch.Generator().manual_seed(seed)
    x = (0.5 + 0.4 * torch.randn(count, *shape, generator=generator)).clamp(0, 1)
    layer = nn.Linear(x[0].numel(), classes).requires_grad_(False)
    layer.weight.copy_(torch.randn(layer.weight.shape, generator=generator))
    layer.bias.copy_(-0.5 * layer.weight.sum(1))
    model = nn.Sequential(nn.Flatten(), layer)
    return model, x, model(x).argmax(1)


def best_margins(model, x, y, threat):
    """The highest margin within the ball and the pixel range, in float64."""
    weight, bias = model[1].weight.double(), model[1].bias.double()
    pixels = x.flatten(1).double()[:, None]
    slope = weight - weight[y][:, None]
    if threat.norm == "linf":
        best = (pixels + threat.eps * slope.sign()).clamp(0, 1)
    elif threat.norm == "l1":
        # The steepest pixels go to their bounds, one after another.
        order = slope.abs().argsort(2, descending=True)
        room = torch.where(slope > 0, 1 - pixels, pixels).gather(2, order)
        moves = (threat.eps - (room.cumsum(2) - room)).clamp(min=0).minimum(room)
        best = pixels + slope.sign() * torch.zeros_like(slope).scatter(2, order, moves)
    else:
        # The optimum is clamp(x + t * slope) for the t that uses the whole budget.
        low = torch.zeros(*slope.shape[:2], 1, dtype=torch.float64)
        high = low + 1e4
        for _ in range(60):
            middle = (low + high) / 2
            best = (pixels + middle * slope).clamp(0, 1)
            fits = (best - pixels).norm(dim=2, keepdim=True) <= threat.eps
            low, high = torch.where(fits, middle, low), torch.where(fits, high, middle)
    margins = (best * slope).sum(2) + bias - bias[y][:, None]
    return margins.scatter(1, y[:, None], -torch.inf).amax(1)


def true_distances(model, x, y, norm):
    low, high = torch.zeros(len(x), 1, 1).double(), torch.full((len(x), 1, 1), float(x[0].numel())).double()
    for _ in range(40):
        middle = (low + high) / 2
        fooled = best_margins(model, x, y, SimpleNamespace(norm=norm, eps=middle)).view(-1, 1, 1) > 0
        low, high = torch.where(fooled, low, middle), torch.where(fooled, middle, high)
    return low.flatten()


def generator_for(x, seed=0):
    return ImageGenerator(seed, torch.arange(len(x)))
