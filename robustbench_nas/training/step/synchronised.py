"""Batch norm over the images of all processes, for the loss alone."""

from typing import Any

import torch
from torch import Tensor, nn

from robustbench_nas.core.errors import InputError
from robustbench_nas.runtime.torch_internals import is_batch_norm

_PLAIN = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class Synchronised(nn.Module):
    """It synchronises the passes that can train the weights: those with autograd on and constant images.

    An attack's passes exchange nothing, so it may take another number of them in each process.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self._places = [
            (parent, name, layer, nn.SyncBatchNorm.convert_sync_batchnorm(layer))
            for parent in model.modules()
            for name, layer in parent.named_children()
            if is_batch_norm(layer)
        ]
        if others := [type(layer).__name__ for _, _, layer, _ in self._places if type(layer) not in _PLAIN]:
            raise InputError(
                f"train.sync_batch_norm would drop what {others[0]} adds to batch norm. Set it to false."
            )

    def forward(self, x: Tensor) -> Any:
        if x.requires_grad or not torch.is_grad_enabled():
            return self.model(x)
        try:
            for parent, name, layer, twin in self._places:
                twin.training, twin.momentum = layer.training, layer.momentum
                setattr(parent, name, twin)
            return self.model(x)
        finally:
            for parent, name, layer, _ in self._places:
                setattr(parent, name, layer)
