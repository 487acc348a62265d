"""Putting any network into channels-last layout, where that is safe."""

from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.models.probing import misfit
from robustbench_nas.ops.strided import make_safe_for_channels_last
from robustbench_nas.runtime.contiguous import avoid_known_faults


def use_fastest_layout(network: nn.Module, info: DataInfo, exact: bool = True) -> None:
    """Channels-last weights make convolutions answer in that layout, whatever their input's.

    The network is tried as `misfit` does with `exact`.
    """
    if not make_safe_for_channels_last(network):
        return
    convs = [module for module in network.modules() if isinstance(module, nn.Conv2d)]
    _set_layout(convs, torch.channels_last)
    with _PoolWatcher() as watcher:
        fails = misfit(network, info, exact)
    if fails:  # A network that calls `view`, for one, needs the default layout.
        _set_layout(convs, torch.contiguous_format)
    elif convs:
        avoid_known_faults(network, ["cuda", "mps"] if watcher.saw_padding else ["mps"])


def use_default_layout(network: nn.Module) -> None:
    for weight in network.parameters():
        weight.data = weight.data.to(memory_format=torch.contiguous_format)


class _PoolWatcher(TorchFunctionMode):
    """Notices a padded average pool, whether a module or the network's own code calls it."""

    saw_padding = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.avg_pool2d:
            self.saw_padding |= bool(np.any(args[3] if len(args) > 3 else kwargs.get("padding", 0)))
        return func(*args, **kwargs)


def _set_layout(convs: list[nn.Conv2d], layout: torch.memory_format) -> None:
    for conv in convs:
        conv.weight.data = torch.empty_like(conv.weight, memory_format=layout).copy_(conv.weight.data)
