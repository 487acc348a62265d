"""The image classifiers and image-text models of transformers, from the Hugging Face hub or a folder."""

import os
from collections.abc import Callable
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError
from robustbench_nas.models.zoo.backbones import no_classifier
from robustbench_nas.models.zoo.preprocessing import Resizing, preprocessed, warn_of_another_size
from robustbench_nas.models.zoo.zero_shot import (
    FAMILIES,
    TEMPLATE,
    ClassNames,
    Template,
    Texts,
    ZeroShot,
    encoded,
    prompts_for,
)
from robustbench_nas.runtime.seeding import seeded_globals

_TRIAL_SIDE = 131  # No network was published for this size.
_WIDE, _BAND = (500, 1000), 200


def hf_model(
    info: DataInfo,
    *,
    name: str,
    pretrained: bool = False,
    template: Template | None = TEMPLATE,
    class_names: ClassNames = None,
) -> nn.Module:
    """A Hugging Face classifier, or CLIP or SigLIP zero-shot, as hf:REPO or hf:FOLDER. Needs the hf extra."""
    config = _config(name)
    if template and _is_image_text(config):
        network = _zero_shot(name, config, prompts_for(info, template, class_names), pretrained)
    elif class_names or template not in (None, TEMPLATE):
        raise InputError(
            f"template and class_names are for zero-shot CLIP and SigLIP. Leave them out of {name}."
        )
    else:
        network = _classifier(name, config, info, pretrained)
    processor = _fetched(_transformers().AutoImageProcessor.from_pretrained, name)
    mean, std, resizing = _measured(processor, network.float(), name)
    if pretrained and resizing:
        warn_of_another_size(network, info, resizing.kept)
    return preprocessed(network, mean, std, resizing)


def pretrained_classes(name: str) -> int | None:
    """How many classes the published weights tell apart. An image-text model takes any number."""
    if _is_image_text(config := _config(name)):
        return None
    # A backbone's configuration has a number of labels too, which is only a default.
    missing = None if _is_saved_as_classifier(config) else _with_weights(name, config, False)[1]
    if missing or not config.num_labels:
        raise no_classifier(name, missing)
    return config.num_labels


def _classifier(name: str, config: Any, info: DataInfo, pretrained: bool) -> nn.Module:
    other_classes = config.num_labels != info.classes
    if other_classes:
        config.num_labels = info.classes
    if pretrained:
        network, missing = _with_weights(name, config, other_classes)
        if missing and not other_classes and _is_saved_as_classifier(config):
            raise no_classifier(name, missing)
    else:
        classifier = _transformers().AutoModelForImageClassification
        network = _fetched(lambda _, **options: classifier.from_config(config, **options), name)
    return network


def _zero_shot(name: str, config: Any, prompts: tuple[str, ...], pretrained: bool) -> nn.Module:
    """Whatever weights the image encoder gets, the prompts are read by the published text encoder."""
    network = _both_encoders(name) if pretrained else _transformers().AutoModel.from_config(config)
    changed = tuple(file.stat().st_mtime_ns for file in sorted(Path(name).expanduser().glob("*")))
    return ZeroShot(network, _texts(name, prompts, changed))


@lru_cache(8)
def _texts(name: str, prompts: tuple[str, ...], _changed: tuple[int, ...]) -> Texts:
    """Every stage opens its model anew, but a process encodes the text once, unless the folder changes."""
    with seeded_globals(0):
        tokenizer = _fetched(_transformers().AutoTokenizer.from_pretrained, name)
        return encoded(_both_encoders(name), tokenizer, prompts)


def _both_encoders(name: str) -> nn.Module:
    load = _transformers().AutoModel.from_pretrained
    network, report = _fetched(load, name, weights_only=True, output_loading_info=True)
    if missing := min(report["missing_keys"], default=None):
        raise InputError(
            f"{name} lacks trained weights ({missing}, for one). Name a model with both encoders."
        )
    return network.float()


def _is_image_text(config: Any) -> bool:
    return config.model_type in FAMILIES and not _is_saved_as_classifier(config)


def _is_saved_as_classifier(config: Any) -> bool:
    return any("ForImageClassification" in name for name in config.architectures or ())


def _with_weights(name: str, config: Any, other_classes: bool) -> tuple[nn.Module, str | None]:
    """The classifier, and the name of a weight that the files lack, if there is one."""
    network, report = _fetched(
        _transformers().AutoModelForImageClassification.from_pretrained,
        name,
        config=config,
        weights_only=True,
        ignore_mismatched_sizes=other_classes,
        output_loading_info=True,
    )
    return network, min(report["missing_keys"], default=None)


def _transformers() -> Any:
    if not find_spec("transformers"):
        raise InputError("hf: models need transformers: pip install 'robustbench-nas[hf]'.")
    import transformers

    return transformers


def _config(name: str) -> Any:
    return _fetched(_transformers().AutoConfig.from_pretrained, name)


def _fetched(load: Callable[..., Any], name: str, **options: Any) -> Any:
    """Code that comes with a model is never run."""
    try:
        return load(os.path.expanduser(name), trust_remote_code=False, **options)  # noqa: PTH111 - no path
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"transformers cannot load {name!r} as an image classifier ({type(error).__name__}: {reason}). "
            "Name a repository of the hub, or a folder with the saved model and its image processor. "
            "If the model needs code of its own, make it in a Python file and name file.py:factory."
        ) from None


def _measured(
    processor: Any, network: nn.Module, name: str
) -> tuple[list[float], list[float], Resizing | None]:
    """The processor's mean, std and resizing. If it swaps the channels, `network` is made to do so.

    Processors differ in many ways, so what one does is measured on made-up images.
    """

    def processed(image: Image.Image) -> Tensor:
        image = image.convert("L" if getattr(network.config, "num_channels", 3) == 1 else "RGB")
        return processor(image, return_tensors="pt")["pixel_values"][0].double()

    black, white, grey, red = (
        processed(Image.new("RGB", (_TRIAL_SIDE, _TRIAL_SIDE), colour))
        for colour in ("black", "white", "#333333", "red")
    )
    if black.ndim != 3 or not torch.allclose(grey, torch.lerp(black, white, 0.2), atol=1e-4):
        raise InputError(
            f"The image processor of {name} does more than resize and normalise. "
            "Write its steps in torch around the network, and name that as file.py:factory."
        )
    low, high, reddish = (image.flatten(1).median(1).values for image in (black, white, red))
    mean, std = (-low / (high - low)).round(decimals=6), (1 / (high - low)).round(decimals=6)
    if reddish[-1] > low[-1] and len(low) == 3:  # The network takes blue first.
        mean, std = mean.flip(0), std.flip(0)
        network.register_forward_pre_hook(_blue_first)
    return mean.tolist(), std.tolist(), _resizing(processor, processed, *black.shape[1:])


def _resizing(
    processor: Any, processed: Callable[[Image.Image], Tensor], height: int, width: int
) -> Resizing | None:
    """`height` and `width` are those of a square image that has been through the processor."""
    if (height, width) == (_TRIAL_SIDE, _TRIAL_SIDE):
        return None
    settings = processor.to_dict()
    # A network of timm on the hub keeps its settings in timm's words.
    settings |= settings.get("data_config") or {}
    bicubic = (
        settings.get("resample") == Image.Resampling.BICUBIC or settings.get("interpolation") == "bicubic"
    )
    down, across = (
        round(_scale(image, axis) * side)
        for axis, (image, side) in enumerate(zip(map(processed, _bands()), _WIDE, strict=True))
    )
    resized = down if across > 1.5 * down * width / height else (down, across)
    return Resizing(resized, (height, width), "bicubic" if bicubic else "bilinear")


def _bands() -> list[Image.Image]:
    """Two wide images, with a light band through the middle: lying, and standing."""
    images = np.full((2, *_WIDE), 64, np.uint8)
    images[0, (_WIDE[0] - _BAND) // 2 : (_WIDE[0] + _BAND) // 2] = 192
    images[1, :, (_WIDE[1] - _BAND) // 2 : (_WIDE[1] + _BAND) // 2] = 192
    return [Image.fromarray(image) for image in images]


def _scale(band: Tensor, axis: int) -> float:
    """By how much the processor has enlarged the band, which it has blurred but whose area it keeps."""
    line = band[0].select(1 - axis, band.shape[2 - axis] // 2)
    light = line[len(line) // 2]
    dark = line[len(line) // 2 + int(len(line) * 0.45)]
    return float(((line - dark) / (light - dark)).sum()) / _BAND


def _blue_first(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].flip(1)
