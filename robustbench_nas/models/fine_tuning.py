"""Preparing a trained network for more training: a last layer for other classes, and frozen layers."""

from collections.abc import Iterator

from torch import nn

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.models.probing import count_classes


def replace_last_layer(network: nn.Module, info: DataInfo) -> None:
    """Layers with an output for each old class start afresh, from the end, until the output changes."""
    old_classes = count_classes(network, info)
    for layer in reversed(list(network.modules())):
        if isinstance(layer, nn.Linear | nn.Conv2d) and len(layer.weight) == old_classes:
            setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", info.classes)
            layer.weight = nn.Parameter(layer.weight.new_empty(info.classes, *layer.weight.shape[1:]))
            if layer.bias is not None:
                layer.bias = nn.Parameter(layer.bias.new_empty(info.classes))
            layer.reset_parameters()
            if count_classes(network, info) != old_classes:
                return


def frozen_layers(network: nn.Module, name: str = "") -> Iterator[str]:
    """The largest parts that have weights, none of which is trained."""
    weights = list(network.parameters())
    if weights and not any(weight.requires_grad for weight in weights):
        yield name
    else:
        for child_name, child in network.named_children():
            yield from frozen_layers(child, f"{name}.{child_name}".lstrip("."))
