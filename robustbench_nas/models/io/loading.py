"""Opening a trained model for evaluation, whatever form it comes in."""

import logging
import sys
from pathlib import Path

import torch
from torch import nn

from robustbench_nas.core.component import Component
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.genotype import NetworkSize
from robustbench_nas.core.paths import user_path
from robustbench_nas.data.datasets import Dataset
from robustbench_nas.models.api import load_model
from robustbench_nas.models.building import Architecture, build_model, build_network, resolve_model
from robustbench_nas.models.io.files import Header, read_header
from robustbench_nas.models.io.restoring import restore
from robustbench_nas.models.io.weights import fill, holds_normalisation, read_state
from robustbench_nas.models.normalize import Normalized, PerChannel
from robustbench_nas.models.probing import class_count_cure, misfit, normalises
from robustbench_nas.plugins.registry import find

_CHECKPOINT_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".tar")
_LIBRARIES = ("timm", "torchvision", "hf")
log = logging.getLogger("robustbench_nas")


def open_model(
    text: str,
    *,
    dataset: Dataset,
    weights: Path | None,
    mean: PerChannel | None,
    std: PerChannel | None,
    size: NetworkSize,
) -> nn.Module:
    """A model with real weights, in eval mode, that takes `dataset`'s pixels in [0, 1]."""
    info, normalise = dataset.info, mean is not None or std is not None
    shape = (info.channels, info.height, info.width)
    if _names_a_checkpoint(text):
        if weights:
            raise InputError(f"{text} is a file of weights itself. Name a network, or leave --weights out.")
        model = _from_model_file(user_path(text), info)
    else:
        architecture = resolve_model(text, size)
        if weights:
            model = _with_weights(architecture, user_path(weights), info)
        elif isinstance(architecture, Component) and architecture.name in _LIBRARIES:
            published = _pretrained(architecture, info)
            model = published.model if normalise else published
        else:
            model = _self_loading(text, architecture, info)
        if not (normalise or normalises(model, shape) or _is_users_file(architecture)):
            log.warning(
                "%s gets plain pixels. If it was trained on normalised ones, give --mean and --std.", text
            )
    if normalise:
        if normalises(model, shape):
            raise InputError(f"{text} already normalises its input. Leave mean and std out.")
        model = Normalized(model, mean, std)
    if reason := misfit(model, info):
        raise InputError(f"{text} does not fit {info.name}: {reason}.")
    return model.eval()


def identity_of(text: str, weights: Path | None, size: NetworkSize) -> str:
    """What settles a model apart from its tensors: options and versions, and no path."""
    if _names_a_checkpoint(text):
        return repr(read_header(user_path(text)))
    architecture = resolve_model(text, size).model_dump_json(exclude={"path"})
    return architecture + repr(weights and read_header(user_path(weights)))


def _names_a_checkpoint(text: str) -> bool:
    path = user_path(text)
    if path.suffix.lower() in (".json", ".py") or text.partition(":")[0] in _LIBRARIES:
        return False
    return path.suffix.lower() in _CHECKPOINT_SUFFIXES or path.is_file()


def _is_users_file(architecture: Architecture) -> bool:
    return isinstance(architecture, Component) and architecture.path is not None


def _from_model_file(file: Path, info: DataInfo) -> nn.Module:
    if header := read_header(file):
        _check_trained_on(header, file, info)
    return load_model(file)


def _check_trained_on(header: Header, file: Path, info: DataInfo) -> None:
    """Global pooling lets a network run on images of any size, and answer nonsense."""
    trained, given = (
        f"{data.channels}x{data.height}x{data.width} images of {data.classes} classes"
        for data in (header.data, info)
    )
    if trained != given:
        raise InputError(
            f"{file} was trained on {header.data.name} ({trained}), but {info.name} has {given}"
            f"{class_count_cure(header.data.classes, info)}."
        )


def _with_weights(architecture: Architecture, file: Path, info: DataInfo) -> nn.Module:
    if header := read_header(file):
        return _with_our_weights(architecture, header, file, info)
    network, state = build_network(architecture, info, seed=0), read_state(file)
    if holds_normalisation(state, network):
        network = Normalized(network, None, None)
    fill(network, state, file)
    return network


def _with_our_weights(architecture: Architecture, header: Header, file: Path, info: DataInfo) -> nn.Module:
    _check_trained_on(header, file, info)
    if not _is_users_file(architecture):
        # Options such as stem_stride change what a network computes, but not its weights' shapes.
        if architecture != header.architecture:
            raise InputError(f"{file} is for another network, and says which. Name it alone, as the model.")
        return load_model(file)
    return restore(file, header, architecture)


def _pretrained(architecture: Component, info: DataInfo) -> Normalized:
    library = sys.modules[find("models", architecture.name).load().__module__]
    name = architecture.options["name"]
    if (classes := library.pretrained_classes(name)) != info.classes:
        raise InputError(
            f"The pretrained {name} has {classes} classes, but {info.name} has {info.classes}"
            f"{class_count_cure(classes, info)}. Give your own weights with --weights."
        )
    options = architecture.options | {"pretrained": True}
    return build_model(architecture.model_copy(update={"options": options}), info, seed=0)


def _self_loading(text: str, architecture: Architecture, info: DataInfo) -> nn.Module:
    """A factory may load its own weights. If they change with the seed, it didn't."""
    first, second = (build_network(architecture, info, seed=seed) for seed in (0, 1))
    for (name, one), other in zip(first.named_parameters(), second.parameters(), strict=True):
        if not torch.allclose(one, other, rtol=0, atol=0, equal_nan=True):
            raise InputError(
                f"{text} has random weights ({name}, for one). Give trained ones with --weights."
            )
    return first
