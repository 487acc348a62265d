"""The space of residual networks. Every choice is made as wide as the cap allows, so none is too large."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Any, get_args

import torch
from pydantic import Field, ValidationError
from torch import nn

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError, first_reason
from robustbench_nas.core.genotype import EXTRAS
from robustbench_nas.core.values import Count, Positive
from robustbench_nas.models.cost import count_multiply_adds, count_parameters, image_shape, widest
from robustbench_nas.models.zoo import residual
from robustbench_nas.models.zoo.residual import Layout, ResidualNetwork, Stage
from robustbench_nas.runtime.seeding import seeded_globals

_MULTIPLY_ADDS_A_PIXEL = 25e6 / 32**2  # At this default, a network for CIFAR-10 costs what fastnet does.
_RELATIVE_WIDTHS = (2, 3, 4, 6)
_GROWTH = 1.5
_CHANNEL_STEP = 4


def default_cap(info: DataInfo) -> float:
    return _MULTIPLY_ADDS_A_PIXEL * info.height * info.width


class Residual:
    """Depth and width by stage, kind of block, kernel, activation, stem, downsampling and head."""

    version = 2

    def __init__(
        self,
        info: DataInfo,
        *,
        max_multiply_adds: Positive | None = None,
        max_parameters: Positive | None = None,
        stages: Annotated[Count, Field(le=residual.MOST_STAGES)] = 3,
        max_blocks: Annotated[Count, Field(le=residual.MOST_BLOCKS)] = 3,
        denoise: bool = True,
        plain: bool = False,
    ) -> None:
        if max_multiply_adds is None and max_parameters is None:
            max_multiply_adds = default_cap(info)
        self._info, self._caps, self._stages = info, (max_multiply_adds, max_parameters), stages
        of_a_stage = {
            "width": _RELATIVE_WIDTHS,
            "blocks": tuple(range(max_blocks + 1)),
            "kernel": (3, 5),
            "extra": tuple(extra for extra in EXTRAS if denoise or extra != "denoise"),
        }
        self.decisions: dict[str, tuple[Any, ...]] = {
            "stem": get_args(residual.Stem),
            "block": tuple(block for block in get_args(residual.Block) if plain or block != "plain"),
            "activation": get_args(residual.Activation),
            "downsampling": get_args(residual.Downsampling),
            "squeeze_excite": (False, True),
            "head": get_args(residual.Head),
        } | {f"{key} {n}": options for n in range(1, stages + 1) for key, options in of_a_stage.items()}

    def add_ops(self, names: Sequence[str]) -> None:
        for number in range(1, self._stages + 1):
            self.decisions[f"extra {number}"] = tuple(
                dict.fromkeys((*self.decisions[f"extra {number}"], *names))
            )

    def genotype(self, chosen: dict[str, Any]) -> dict[str, Any]:
        stages = [
            {key: chosen[f"{key} {number}"] for key in Stage.model_fields}
            for number in range(1, self._stages + 1)
        ]
        for index, stage in enumerate(stages):
            stage["width"] = round(10 * stage["width"] * _GROWTH**index)
            # A kernel without a block changes nothing, and equal networks should share their trials.
            stage["kernel"] = stage["kernel"] if stage["blocks"] else 3
        shape = Layout(**{key: chosen[key] for key in Layout.model_fields if key != "stages"}, stages=stages)
        # The user's op may be another one by the next call.
        fit = fitted.__wrapped__ if _has_ops(shape) else fitted
        return fit(shape, self._info, *self._caps).model_dump(mode="json")

    def network(self, values: dict[str, Any]) -> nn.Module:
        try:
            layout = Layout.model_validate(values)
        except ValidationError as error:
            place = ".".join(map(str, error.errors()[0]["loc"]))
            raise InputError(
                f"In a genotype of the space residual, at {place}: {first_reason(error)}."
            ) from None
        return ResidualNetwork(layout, self._info)


@lru_cache(maxsize=4096)
def fitted(shape: Layout, info: DataInfo, multiply_adds: float | None, parameters: float | None) -> Layout:
    """`shape`, whose widths are only proportions, at the largest scale within both caps."""

    def load(channels: int) -> float:
        # The user's op may need its values.
        with seeded_globals(0) if _has_ops(shape) else torch.device("meta"):
            outline = ResidualNetwork(_scaled(shape, channels), info)
            counted = (
                count_multiply_adds(outline, image_shape(info))
                if _has_ops(shape)
                else outline.multiply_adds(info.height, info.width)
            )
        return max(
            counted / multiply_adds if multiply_adds else 0,
            count_parameters(outline) / parameters if parameters else 0,
        )

    if channels := widest(load, residual.MOST_CHANNELS):
        return _scaled(shape, channels)
    if (plainer := _plainer(shape)) == shape:
        raise InputError(
            f"The cap of the space residual is too low: its least networks need {load(1):.2g} times as much."
        )
    return fitted.__wrapped__(plainer, info, multiply_adds, parameters)


def _has_ops(shape: Layout) -> bool:
    return any(stage.extra not in EXTRAS for stage in shape.stages)


def _plainer(shape: Layout) -> Layout:
    """One step toward the cheapest network. All shapes end there, so a cap fits every choice or none."""
    deepest = max(shape.stages, key=lambda stage: stage.blocks)
    if deepest.blocks:
        fewer = deepest.model_copy(update={"blocks": deepest.blocks - 1})
        stages = tuple(fewer if stage is deepest else stage for stage in shape.stages)
        return shape.model_copy(update={"stages": stages})
    if shape.head != "mean":
        return shape.model_copy(update={"head": "mean"})
    stages = tuple(stage.model_copy(update={"extra": "none"}) for stage in shape.stages)
    return shape.model_copy(update={"stem": "3x3/2", "downsampling": "average", "stages": stages})


def _scaled(shape: Layout, channels: int) -> Layout:
    """With about `channels` in its widest stage."""
    scale = channels / max(stage.width for stage in shape.stages) / _CHANNEL_STEP
    stages = tuple(
        stage.model_copy(update={"width": _CHANNEL_STEP * max(1, round(scale * stage.width))})
        for stage in shape.stages
    )
    return shape.model_copy(update={"stages": stages})
