"""Putting any network into channels-last layout, where that is safe."""

import torch
from torch import nn

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.models.probing import misfit
from robustbench_nas.ops.strided import make_safe_for_channels_last


def use_fastest_layout(network: nn.Module, info: DataInfo) -> None:
    """Channels-last weights make convolutions answer in that layout, whatever their input's."""
    if not make_safe_for_channels_last(network):
        return
    convs = [module for module in network.modules() if isinstance(module, nn.Conv2d)]
    _set_layout(convs, torch.channels_last)
    if misfit(network, info):  # the network calls `view`, say
        _set_layout(convs, torch.contiguous_format)


def _set_layout(convs: list[nn.Conv2d], layout: torch.memory_format) -> None:
    for conv in convs:
        conv.weight.data = torch.empty_like(conv.weight, memory_format=layout).copy_(conv.weight.data)
