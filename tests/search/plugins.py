"""A space and scorers as a user would write them, and some with faults."""

import torch
from torch import nn


class Widths:
    def __init__(self, info, *, most=32):
        self.info, self.decisions = info, {"hidden": [4, 8, most], "activation": ["ReLU", "Tanh"]}

    def network(self, values):
        inputs, hidden = self.info.channels * self.info.height * self.info.width, values["hidden"]
        first, last = nn.Linear(inputs, hidden), nn.Linear(hidden, self.info.classes)
        return nn.Sequential(nn.Flatten(), first, getattr(nn, values["activation"])(), last)


class OneClassShort(Widths):
    def network(self, values):
        return super().network(values).append(nn.Linear(self.info.classes, self.info.classes - 1))


class Moody(Widths):
    def genotype(self, chosen):
        return chosen | {"hidden": int(torch.randint(2, 1000, ()))}


class WithClasses(Widths):
    def __init__(self, info):
        self.decisions = {"activation": [nn.ReLU, nn.Tanh]}


def wide(model, x, y, threat, generator):
    return 1e6 * sum(weight.numel() for weight in model.parameters())


def not_a_number(model, x, y, threat, generator):
    return torch.tensor(float("nan"))


def indifferent(model, x, y, threat, generator):
    return -3
