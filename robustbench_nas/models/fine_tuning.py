"""Preparing a trained network for more training: a last layer for other classes, and frozen layers."""

from collections.abc import Iterable, Iterator

from torch import nn


def replace_last_layer(network: nn.Module, old_classes: int, classes: int) -> None:
    """The last layer that has `old_classes` outputs, if there is one, starts afresh with `classes`."""
    for layer in reversed(list(network.modules())):
        if isinstance(layer, nn.Linear | nn.Conv2d) and len(layer.weight) == old_classes:
            setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", classes)
            layer.weight = nn.Parameter(layer.weight.new_empty(classes, *layer.weight.shape[1:]))
            if layer.bias is not None:
                layer.bias = nn.Parameter(layer.bias.new_empty(classes))
            layer.reset_parameters()
            return


def frozen_layers(network: nn.Module, name: str = "") -> Iterator[str]:
    """The largest parts that have weights, none of which is trained."""
    weights = list(network.parameters())
    if weights and not any(weight.requires_grad for weight in weights):
        yield name
    else:
        for child_name, child in network.named_children():
            yield from frozen_layers(child, f"{name}.{child_name}".lstrip("."))


def keep_in_eval_mode(network: nn.Module, names: Iterable[str]) -> None:
    """From now on these parts run in eval mode, whoever calls `train()`, and so keep their statistics."""
    for name in names:
        for layer in network.get_submodule(name).modules():
            layer.register_forward_pre_hook(_in_eval_mode)


def _in_eval_mode(layer: nn.Module, _inputs: object) -> None:
    if layer.training:
        layer.eval()
