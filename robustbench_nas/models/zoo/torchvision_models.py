"""Any classifier of torchvision."""

import warnings
from typing import Any

from torch import nn
from torchvision import models

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError, suggest
from robustbench_nas.core.values import Count
from robustbench_nas.models.probing import misfit
from robustbench_nas.models.zoo.preprocessing import Resizing, preprocessed, warn_of_another_size


def torchvision_model(
    info: DataInfo, *, name: str, pretrained: bool = False, size: Count | None = None
) -> nn.Module:
    """Any torchvision classifier with its own preprocessing, as torchvision:NAME or NAME.WEIGHTS.

    `size` resizes the images inside the model. Without it, they get the published size if they have the
    published classes, or if the network cannot take them as they are.
    """
    architecture, weights = _look_up(name)
    recipe = weights.transforms()
    side = recipe.crop_size[0]
    network = _network(architecture, info.classes, side, weights if pretrained else None)
    resizing = None
    if size:
        resizing = Resizing((size, size), (size, size), recipe.interpolation.value)
    elif info.classes == pretrained_classes(name) or misfit(network, info.model_copy(update={"channels": 3})):
        resizing = Resizing(recipe.resize_size[0], (side, side), recipe.interpolation.value)
    if pretrained:
        warn_of_another_size(network, info, (side, side))
    return preprocessed(network, recipe.mean, recipe.std, resizing)


def pretrained_classes(name: str) -> int:
    """How many classes the published weights tell apart."""
    return len(_look_up(name)[1].meta["categories"])


def _look_up(name: str) -> tuple[str, Any]:
    architecture, _, tag = name.partition(".")
    if architecture not in (classifiers := models.list_models(models)):
        raise InputError(
            f"torchvision has no classifier {architecture!r}. {suggest(architecture, classifiers)}"
        )
    published = models.get_model_weights(architecture).__members__
    if (tag := tag.upper() or "DEFAULT") not in published:
        raise InputError(f"torchvision has no weights {tag!r} for {architecture}. {suggest(tag, published)}")
    return architecture, published[tag]


def _network(architecture: str, classes: int, side: int, weights: Any) -> nn.Module:
    # A transformer's position embeddings have the size of its images.
    options = {"image_size": side} if architecture.startswith("vit") else {}
    if architecture in ("googlenet", "inception_v3"):
        # Their published weights expect one more rescaling, which torchvision turns on only as it loads them.
        options = {"transform_input": True}
    with warnings.catch_warnings(action="ignore"):
        network = models.get_model(architecture, num_classes=classes, **options)
    if weights:
        own = network.state_dict()
        published = _published(architecture, weights).state_dict()
        # With other classes, the last layer keeps its new weights.
        network.load_state_dict(
            own | {key: value for key, value in published.items() if value.shape == own[key].shape}
        )
    return network


def _published(architecture: str, weights: Any) -> nn.Module:
    try:
        # torchvision would unpickle whatever its cache holds, so the file must first pass as mere weights.
        weights.get_state_dict(check_hash=True, weights_only=True)
        return models.get_model(architecture, weights=weights)
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise InputError(
            f"torchvision could not get {weights} ({type(error).__name__}: {reason}). "
            f"Fetch {weights.url} by hand, and give it with --weights."
        ) from None
