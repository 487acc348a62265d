"""How many images the cascade puts into one call of the model.

A small call costs a device about as much as a larger one, so a stage fills its calls. A GPU has room
for far more images than a CPU, and so gets through a stage in fewer calls.
"""

from dataclasses import dataclass

from torch import Tensor, nn

_USUAL_GROUP = 32
_MOST_PROPOSALS = 4
_CPU_FREE_PIXELS = 8192
_GPU_FREE_PIXELS = 800_000
_GPU_FREE_WORK = 2.5e11  # In weights times pixels. This is about 20 CIFAR-10 images on a ResNet-18.


@dataclass(frozen=True)
class Sizing:
    free_rows: int
    """A call with fewer images than this takes about as long as one with this many."""
    least_group: int
    """How many items a stage must move at a time to fill its calls."""
    least_proposals: int = 1

    def proposals(self, images: int) -> int:
        """How many of Square's proposals for each image share a call."""
        return min(max(self.least_proposals, self.free_rows // images), _MOST_PROPOSALS)


def sizing_for(model: nn.Module, x: Tensor) -> Sizing:
    return (cpu_sizing if x.device.type == "cpu" else gpu_sizing)(model, x.shape[2:].numel())


def cpu_sizing(model: nn.Module, pixels: int) -> Sizing:
    free_rows = _CPU_FREE_PIXELS // pixels
    return Sizing(free_rows, free_rows)


def gpu_sizing(model: nn.Module, pixels: int) -> Sizing:
    """A large model keeps a GPU busy with few images, so its stages stay as small as on a CPU."""
    weights = max(1, sum(weight.numel() for weight in model.parameters()))
    free_rows = int(min(_GPU_FREE_PIXELS, _GPU_FREE_WORK / weights) // pixels)
    group = free_rows // _MOST_PROPOSALS
    return Sizing(free_rows, group, least_proposals=max(1, free_rows // max(group, _USUAL_GROUP)))
