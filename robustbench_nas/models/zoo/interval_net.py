"""A small network that interval bounds suit: few layers, each with batch norm."""

import torch
from torch import Tensor, nn

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.values import Positive
from robustbench_nas.models.normalize import Normalized

_LEVELS, _SHARPNESS = (0.33, 0.5, 0.66), 50


class _Thresholds(nn.Module):
    """Under an eps of 0.3, no black or white pixel can cross any level, and a grey one cannot cross all."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([((x - level) * _SHARPNESS).clamp(-0.5, 0.5) + 0.5 for level in _LEVELS], 1)


def interval_net(info: DataInfo, *, width: Positive = 1.0, threshold: bool = False) -> nn.Module:
    """Two convolutions and a hidden layer. `threshold` first compares each pixel with three levels."""
    first, second, hidden = (max(1, round(size * width)) for size in (12, 32, 192))
    channels = info.channels * (len(_LEVELS) if threshold else 1)
    features = second * (info.height // 4) * (info.width // 4)
    layers = [
        *(nn.Conv2d(channels, first, 4, 2, 1, bias=False), nn.BatchNorm2d(first), nn.ReLU()),
        *(nn.Conv2d(first, second, 4, 2, 1, bias=False), nn.BatchNorm2d(second), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(features, hidden, bias=False), nn.BatchNorm1d(hidden), nn.ReLU()),
        nn.Linear(hidden, info.classes),
    ]
    return (
        Normalized(nn.Sequential(_Thresholds(), *layers), None, None) if threshold else nn.Sequential(*layers)
    )
