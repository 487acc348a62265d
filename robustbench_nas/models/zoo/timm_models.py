"""Any network of timm."""

from functools import partial
from statistics import fmean
from typing import Any, cast

import timm
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.hooks import RemovableHandle

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError, suggest
from robustbench_nas.core.values import Count
from robustbench_nas.models.normalize import Normalized
from robustbench_nas.models.probing import misfit
from robustbench_nas.models.zoo.backbones import no_classifier
from robustbench_nas.models.zoo.preprocessing import warn_of_another_size

_TRIAL_SIDES = (32, 64, 128)
_WIDEST_EMBEDDING = 4096


def timm_model(
    info: DataInfo, *, name: str, pretrained: bool = False, size: Count | None = None
) -> nn.Module:
    """Any timm network, as timm:NAME. `size` resizes the images inside the model.

    Without it, images are resized only if the network cannot take them as they are.
    """
    _check_name(name)
    try:
        network = timm.create_model(name, pretrained, in_chans=info.channels, num_classes=info.classes)
    except Exception as error:
        hint = " Pretrained weights need the network, or a filled Hugging Face cache." if pretrained else ""
        raise InputError(f"timm could not make {name!r}: {type(error).__name__}: {error}.{hint}") from None
    config = cast(dict[str, Any], network.pretrained_cfg)
    if size:
        _resize_inputs(network, size)
    elif misfit(network, info):
        _enlarge_until_it_fits(network, info, config["input_size"][-1])
    if not pretrained:
        return network
    warn_of_another_size(network, info, tuple(config["input_size"][1:]))
    if len(config["mean"]) == info.channels:
        return Normalized(network, config["mean"], config["std"])
    return Normalized(network, fmean(config["mean"]), fmean(config["std"]))


def pretrained_classes(name: str) -> int:
    """How many classes the published weights tell apart."""
    _check_name(name)
    config = timm.models.get_pretrained_cfg(name)
    if config is None or not config.has_weights:
        raise InputError(f"timm has no pretrained weights for {name!r}. Give yours with --weights.")
    # The last layer of a CLIP tower projects to an embedding, whose width timm gives as its classes.
    if not (config.label_names or config.num_classes == 1000 or config.num_classes > _WIDEST_EMBEDDING):
        raise no_classifier(name)
    return config.num_classes


def _check_name(name: str) -> None:
    # This also keeps out timm's "hf-hub:" and "local-dir:" forms, which fetch or read a configuration.
    architecture, _, tag = name.partition(".")
    if architecture not in timm.list_models():
        hint = suggest(architecture, timm.list_models())
        hint = hint if hint.startswith("Did") else "timm.list_models() gives the names."
        raise InputError(f"timm has no model {architecture!r}. {hint}")
    if tag and name not in (tagged := timm.list_models(f"{architecture}.*", include_tags=True)):
        raise InputError(f"timm has no weights called {name!r}. {suggest(name, tagged)}")


def _enlarge_until_it_fits(network: nn.Module, info: DataInfo, native_side: int) -> None:
    larger = [side for side in _TRIAL_SIDES if min(info.height, info.width) < side < native_side]
    for side in [*larger, native_side]:
        hook = _resize_inputs(network, side)
        if not misfit(network, info):
            return
        hook.remove()


def _resize_inputs(network: nn.Module, side: int) -> RemovableHandle:
    # A hook, unlike a wrapper, leaves the weights' names as timm has them.
    return network.register_forward_pre_hook(partial(_resized, side))


def _resized(side: int, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return F.interpolate(inputs[0], (side, side), mode="bilinear")
