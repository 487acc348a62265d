"""How much work each benchmark does, and the images and weights that it starts from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.genotype import NetworkSize
from robustbench_nas.data.images import TensorImages
from robustbench_nas.models.building import build_model, resolve_model


@dataclass(frozen=True)
class Workload:
    device: torch.device
    batch_size: int
    batches: int
    width: float = 1.0
    """Multiplies every network's channels."""
    cheap_order: bool = False
    """Whether the baseline gets the cheap order of the denoising product."""
    switches: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Further sides: rbnas with these settings of its trainer."""
    data_dir: Path | None = None

    @property
    def images(self) -> int:
        return self.batch_size * self.batches

    def channels(self, full: int) -> int:
        return round(full * self.width)


def made_up_images(info: DataInfo, count: int) -> TensorImages:
    """Smooth noise of the dataset's shape. The work doesn't depend on what the images show."""
    generator = torch.Generator().manual_seed(0)
    coarse = torch.rand(count, info.channels, 8, 8, generator=generator)
    pixels = F.interpolate(coarse, (info.height, info.width), mode="bilinear")
    return TensorImages((pixels * 255).byte(), torch.randint(info.classes, (count,), generator=generator))


@torch.no_grad()
def model_and_images(name: str, info: DataInfo, work: Workload) -> tuple[nn.Module, TensorImages]:
    """A network with settled statistics in which every op counts, and images that it gets right."""
    model = build_model(resolve_model(name, NetworkSize()), info, seed=0).to(work.device)
    images = made_up_images(info, work.images)
    batches = torch.arange(work.images).split(work.batch_size)
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.weight.clamp_(min=0.01)  # the scale of a Gabor or denoising branch starts at zero
        norm.momentum = 1.0
    model(images.batch(batches[0], work.device))
    for norm in norms:
        norm.momentum = 0.1
    labels = torch.cat([model.eval()(images.batch(rows, work.device)).argmax(1) for rows in batches])
    return model, TensorImages(images.pixels, labels)
