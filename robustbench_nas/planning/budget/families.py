"""The networks that a race starts from, each at the size that suits the time, and their neighbours."""

import math
import random
from typing import Any, NamedTuple, get_args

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
_DECISIONS = ("stem", "block", "activation", "downsampling", "head")

Named = tuple[str, Architecture]


def best_size(work: float, info: DataInfo, images: int) -> float:
    """Returns the multiply-adds of a network whose training may do `work`: that number times its images."""
    balanced = math.sqrt(work * _MULTIPLY_ADDS_AN_IMAGE * info.height * info.width / 32**2)
    return min(max(balanced, work / (_MOST_EPOCHS * images)), _MOST_GROWTH * balanced)


class Family(NamedTuple):
    """A shape of the space `residual`, at any width."""

    name: str
    shape: str
    """Its options for `_DECISIONS`."""
    stages: tuple[tuple[float, int], ...]
    """The relative width and the blocks of each."""
    is_standard: bool = False
    """Whether it races as the model of its name. Its shape then only says where a search goes on from."""

    def sized(self, cap: float, info: DataInfo) -> Named:
        return self._standard(cap, info) if self.is_standard else self._in_the_space(cap, info)

    def neighbours(self, seed: int) -> list["Family"]:
        """Returns the families that differ from it in one decision, in a random order."""
        options, found = self.shape.split(), dict[str, dict[str, Any]]()
        has_blocks = any(blocks for _, blocks in self.stages)
        for place, decision in enumerate(_DECISIONS):
            for other in get_args(Layout.model_fields[decision].annotation):
                if other != options[place] and (has_blocks or decision != "block"):
                    shape = " ".join([*options[:place], other, *options[place + 1 :]])
                    found[f"{decision} {other}"] = {"shape": shape}
        for place, (width, blocks) in enumerate(self.stages):
            for word, stage in (("deeper", (width, blocks + 1)), ("wider", (2 * width, blocks))):
                stages = (*self.stages[:place], stage, *self.stages[place + 1 :])
                found[f"{word} stage {place + 1}"] = {"stages": stages}
        return [
            self._replace(name=f"{self.name} with {change},", is_standard=False, **found[change])
            for change in random.Random(seed).sample(list(found), len(found))
        ]

    def _standard(self, cap: float, info: DataInfo) -> Named:
        def text(steps: int) -> str:
            return f"{self.name}:width={steps * _WIDTH_STEP:g}"

        def load(steps: int) -> float:
            with torch.device("meta"):
                outline = unchecked_network(resolve("models", text(steps)), info)
            return count_multiply_adds(outline, image_shape(info)) / cap

        chosen = text(max(3, widest(load, _MOST_STEPS)))
        return chosen, resolve("models", chosen)

    def _in_the_space(self, cap: float, info: DataInfo) -> Named:
        """A larger image gets a strided stem, and further stages without blocks in front."""
        keys = dict(zip(_DECISIONS, self.shape.split(), strict=True))
        halvings = max(0, round(math.log2(min(info.height, info.width) / 32)))
        stem = "6x6/2" if halvings and keys["stem"] == "3x3" else keys["stem"]
        added = min(halvings - (stem != keys["stem"]), MOST_STAGES - len(self.stages))
        front = [(self.stages[0][0] / 2 ** (number / 2), 0) for number in range(added, 0, -1)]
        stages = [
            {"width": round(64 * width), "blocks": blocks, "kernel": 3, "extra": "none"}
            for width, blocks in (*front, *self.stages)
        ]
        shape = Layout.model_validate(keys | {"stem": stem, "squeeze_excite": False, "stages": stages})
        values = fitted(shape, info, max(cap, 300 * info.height * info.width), None).model_dump(mode="json")
        genotype = SpaceGenotype(space=resolve("spaces", "residual"), values=values)
        widths = "-".join(str(stage["width"]) for stage in values["stages"])
        return f"{self.name} {widths}", GenotypeNetwork(genotype=genotype, size=NetworkSize())


FAMILIES = (
    Family("fastnet", "6x6/2 single silu average quarters", ((1, 0), (2, 1), (3, 1)), is_standard=True),
    Family("resnet18", "3x3 basic relu stride mean", ((1, 2), (2, 1), (4, 1), (8, 1)), is_standard=True),
    Family("vgg16", "3x3 plain relu max mean", ((1, 1), (2, 1), (4, 2), (8, 2), (8, 2)), is_standard=True),
    Family("strided convnet", "6x6/2 single silu average dense", ((1, 0), (2, 0), (4, 0))),
    # Blocks at the full resolution cost much time, and gain little.
    Family("narrow resnet", "3x3 basic relu stride mean", ((1, 0), (1, 1), (2, 1), (4, 1))),
)
