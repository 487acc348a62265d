"""The networks that a race starts from, each at the size that suits the time."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.genotype import GenotypeNetwork, NetworkSize, SpaceGenotype
from robustbench_nas.models.building import Architecture, unchecked_network
from robustbench_nas.models.cost import count_multiply_adds, image_shape, widest
from robustbench_nas.models.zoo.residual import MOST_STAGES, Layout
from robustbench_nas.plugins.components import resolve
from robustbench_nas.searching.spaces.residual import fitted

_WIDTH_STEP, _MOST_STEPS = 1 / 64, 512
# For 32 x 32 pixels, a network of so many multiply-adds is best trained on one image for each of these.
_MULTIPLY_ADDS_AN_IMAGE = 20
_MOST_EPOCHS, _MOST_GROWTH = 60, 3  # With few images, a larger network takes the place of further epochs.

Named = tuple[str, Architecture]


def best_size(work: float, info: DataInfo, images: int) -> float:
    """Returns the multiply-adds of a network whose training may do `work`: that number times its images."""
    balanced = math.sqrt(work * _MULTIPLY_ADDS_AN_IMAGE * info.height * info.width / 32**2)
    return min(max(balanced, work / (_MOST_EPOCHS * images)), _MOST_GROWTH * balanced)


def _standard(name: str, cap: float, info: DataInfo) -> Named:
    def text(steps: int) -> str:
        return f"{name}:width={steps * _WIDTH_STEP:g}"

    def load(steps: int) -> float:
        with torch.device("meta"):
            outline = unchecked_network(resolve("models", text(steps)), info)
        return count_multiply_adds(outline, image_shape(info)) / cap

    chosen = text(max(3, widest(load, _MOST_STEPS)))
    return chosen, resolve("models", chosen)


def _in_the_space(
    name: str, blocks: tuple[int, ...], keys: dict[str, Any], cap: float, info: DataInfo
) -> Named:
    """A larger image gets a strided stem, and further stages without blocks in front."""
    halvings = max(0, round(math.log2(min(info.height, info.width) / 32)))
    stem = "6x6/2" if halvings else keys["stem"]
    added = min(halvings - (stem != keys["stem"]), MOST_STAGES - len(blocks))
    stages = [
        {"width": round(16 * 2 ** (number - added / 2)), "blocks": count, "kernel": 3, "extra": "none"}
        for number, count in enumerate([*[0] * added, *blocks])
    ]
    shape = Layout.model_validate({"squeeze_excite": False} | keys | {"stem": stem, "stages": stages})
    values = fitted(shape, info, max(cap, 300 * info.height * info.width), None).model_dump(mode="json")
    genotype = SpaceGenotype(space=resolve("spaces", "residual"), values=values)
    widths = "-".join(str(stage["width"]) for stage in values["stages"])
    return f"{name} {widths}", GenotypeNetwork(genotype=genotype, size=NetworkSize())


_PLAIN = {"stem": "3x3", "block": "single", "activation": "relu", "downsampling": "stride", "head": "dense"}
_STRIDED = _PLAIN | {"stem": "6x6/2", "activation": "silu", "downsampling": "average"}
_DEEP = _PLAIN | {"block": "basic", "activation": "silu", "head": "quarters"}
FAMILIES: list[Callable[[float, DataInfo], Named]] = [
    *(partial(_standard, name) for name in ("fastnet", "resnet18", "vgg16")),
    partial(_in_the_space, "convnet", (0, 0, 0), _PLAIN),
    partial(_in_the_space, "strided convnet", (0, 0, 0), _STRIDED),
    partial(_in_the_space, "narrow resnet", (1, 2, 2), _DEEP),
]
