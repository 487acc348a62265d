from torch import nn


def smooth():
    """It has no kink that could magnify another CPU's rounding."""
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(144, 10))
