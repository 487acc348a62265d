"""ME-Net (Yang et al. 2019): drop pixels at random and estimate the image from the rest."""

from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from robustbench_nas.core.values import Fraction
from robustbench_nas.defenses.adversarial import PGDTraining

Part = Annotated[Fraction, Field(gt=0)]


class MatrixEstimation(nn.Module):
    """It is random in eval mode too, and its backward pass is the identity."""

    def __init__(self, least_kept: float, most_kept: float, rank: float) -> None:
        super().__init__()
        self.least_kept, self.most_kept, self.rank = least_kept, most_kept, rank

    def forward(self, x: Tensor) -> Tensor:
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            estimate = self._estimate(x)
        return estimate + (x - x.detach())

    def _estimate(self, x: Tensor) -> Tensor:
        # The channels stand side by side in one matrix, centred on grey.
        matrices = (2 * x.nan_to_num() - 1).transpose(1, 2).flatten(2)
        chance = self.least_kept + (self.most_kept - self.least_kept) * torch.rand_like(matrices[:, :1, :1])
        kept = torch.rand_like(matrices) < chance
        left, values, right = torch.linalg.svd(matrices * kept, full_matrices=False)
        rank = max(1, int(self.rank * values.shape[1]))
        rebuilt = left[:, :, :rank] * values[:, None, :rank] @ right[:, :rank]
        rebuilt = rebuilt / kept.float().mean((1, 2), keepdim=True).clamp_min(1e-6)
        return (rebuilt.clamp(-1, 1).unflatten(2, (x.shape[1], -1)).transpose(1, 2) + 1) / 2


@dataclass(frozen=True, kw_only=True)
class MENet(PGDTraining):
    """PGD training through the estimation, which stays a part of the saved model."""

    least_kept: Part = 0.4
    most_kept: Part = 0.6
    rank: Part = 0.8

    def wrap(self, model: nn.Module) -> nn.Module:
        return nn.Sequential(MatrixEstimation(self.least_kept, self.most_kept, self.rank), model)
