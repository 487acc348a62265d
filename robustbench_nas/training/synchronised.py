"""Batch norm over the images of all processes, for the loss alone."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from torch import nn

from robustbench_nas.core.errors import InputError
from robustbench_nas.runtime.torch_internals import is_batch_norm

_PLAIN = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def synchronising(model: nn.Module) -> Callable[[], AbstractContextManager[None]]:
    """Gives a context in which stand-ins with the same tensors replace the layers.

    Attacks and checks keep the originals, which exchange nothing.
    """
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
    stand_ins = [nn.SyncBatchNorm.convert_sync_batchnorm(layer) for _, _, layer in places]

    @contextmanager
    def synchronised() -> Iterator[None]:
        try:
            for (parent, name, _), stand_in in zip(places, stand_ins, strict=True):
                setattr(parent, name, stand_in)
            yield
        finally:
            for parent, name, layer in places:
                setattr(parent, name, layer)

    return synchronised
