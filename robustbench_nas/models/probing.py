"""Trying a model on blank images, to see whether it fits the data and what it does with it."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError, PluginError
from robustbench_nas.models.borrowing import modes_of, restore_modes, set_eval_mode
from robustbench_nas.models.classifier import CannotClassify, as_classifier, failure
from robustbench_nas.models.outputs import score_tables
from robustbench_nas.runtime.devices import device_of
from robustbench_nas.runtime.seeding import seeded_globals

_IMAGES = 2


def misfit(model: nn.Module, info: DataInfo, exact: bool = True) -> str | None:
    """Why `model` cannot classify such images; None if it can.

    Training needs scores for the `exact` classes, for a batch of any size. A model that is only judged may be
    called in any way that the evaluator knows, and have one class more, for images that it rejects.
    """
    try:
        classes = (_exact_classes if exact else _readable_classes)(model, info)
    except CannotClassify as error:
        return str(error)
    if classes == info.classes or (not exact and classes == info.classes + 1):
        return None
    return f"it has {classes} classes, not {info.classes}{class_count_hint(classes, info) if exact else ''}"


def count_classes(model: nn.Module, info: DataInfo) -> int | None:
    """How many classes the evaluator would find in the model's output; None if it fails on such images."""
    with suppress(CannotClassify):
        return _readable_classes(model, info)
    return None


def _readable_classes(model: nn.Module, info: DataInfo) -> int:
    return _scores(model, (info.channels, info.height, info.width), info.classes).shape[1]


def _exact_classes(model: nn.Module, info: DataInfo) -> int:
    modes, shape = modes_of(model), (info.channels, info.height, info.width)
    try:
        set_eval_mode(model)
        with torch.no_grad(), seeded_globals(0, device_of(model)):
            scores = score_tables(model(_blank_images(model, shape)), _IMAGES, info.classes)[0][1]
    except (InputError, PluginError):
        raise
    except Exception as error:
        raise CannotClassify(failure(shape, error)) from error
    finally:
        restore_modes(modes)
    if not scores.is_floating_point():
        raise CannotClassify("it returns classes, and not a score for each")
    return max(2, scores.shape[1])


def class_count_hint(model_classes: int, info: DataInfo) -> str:
    if model_classes <= info.classes:
        return ""
    return f" (if your folder or .npz only lacks the last classes, add :classes={model_classes} to its path)"


def normalises(model: nn.Module, shape: Sequence[int]) -> bool:
    """Whether some layer holds a mean and a std of such images, under their usual names, and uses them."""
    for module in model.modules():
        mean, std = (_per_channel(module, names, shape[0]) for names in (("mean", "mu"), ("std", "sigma")))
        if mean and std and _is_used(module, mean, model, shape):
            return True
    return False


def _per_channel(module: nn.Module, names: tuple[str, ...], channels: int) -> str | None:
    for name in names:
        with suppress(TypeError, ValueError, RuntimeError):
            if torch.as_tensor(getattr(module, name, None)).numel() in (1, channels):
                return name
    return None


def _is_used(module: nn.Module, name: str, model: nn.Module, shape: Sequence[int]) -> bool:
    """Whether a NaN in its place reaches the logits, or breaks the model on the way."""
    value = getattr(module, name)
    nans = torch.as_tensor(value) * torch.nan
    # An entry here hides a buffer or a parameter of the same name.
    attributes, own = vars(module), vars(module).get(name)
    attributes[name] = nans if isinstance(value, Tensor) else nans.tolist()
    try:
        return bool(_scores(model, shape).isnan().any())
    except Exception:
        return True
    finally:
        attributes.pop(name) if own is None else attributes.update({name: own})


def _scores(model: nn.Module, shape: Sequence[int], classes: int = 2) -> Tensor:
    """The model's answer as the evaluator reads it. The model and the global random state are kept."""
    x = _blank_images(model, shape)[:1]  # The user may have asked for batches of one.
    with seeded_globals(0, x.device), as_classifier(model, x, classes) as classifier, torch.no_grad():
        return classifier(x)


def _blank_images(model: nn.Module, shape: Sequence[int]) -> Tensor:
    return torch.full((_IMAGES, *shape), 0.5, device=device_of(model))
