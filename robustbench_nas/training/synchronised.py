"""Batch norm over the images of all processes, for the steps alone."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from robustbench_nas.core.errors import InputError
from robustbench_nas.runtime.torch_internals import is_batch_norm

_PLAIN = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


@contextmanager
def synchronised(model: nn.Module) -> Iterator[None]:
    """The stand-ins share the originals' tensors. The leader's checks, made alone, need the originals."""
    places = [
        (parent, name, layer)
        for parent in model.modules()
        for name, layer in parent.named_children()
        if is_batch_norm(layer)
    ]
    if others := [type(layer).__name__ for _, _, layer in places if type(layer) not in _PLAIN]:
        raise InputError(
            f"train.sync_batch_norm would drop what {others[0]} adds to batch norm. Set it to false."
        )
    try:
        for parent, name, layer in places:
            setattr(parent, name, nn.SyncBatchNorm.convert_sync_batchnorm(layer))
        yield
    finally:
        for parent, name, layer in places:
            setattr(parent, name, layer)
