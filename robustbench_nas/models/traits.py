"""What a training's defaults need to know of its network."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from robustbench_nas.models.cost import count_parameters
from robustbench_nas.runtime.torch_internals import is_batch_or_instance_norm

_LEAST_SIDE, _MOST_SIDE, _MATRICES_READ = 8, 256, 8
_BEYOND_THE_EDGE, _BEYOND_CHANCE = 1.25, 6


@dataclass(frozen=True)
class NetworkTraits:
    parameters: int = 1
    kernels: int = 0
    """How many convolutions there are."""
    matrices: int = 0
    """How many other weights have several dimensions."""
    kernel_fraction: float = 0.0
    """The fraction of the parameters that is in convolutions."""
    has_norms: bool = False
    has_sync_batch_norm: bool = False
    has_plain_kernels: bool = True
    """Whether each weight of four dimensions is a convolution's kernel, and does not start at zero."""
    is_trained: bool = False


def network_traits(network: nn.Module, *, is_trained: bool = False) -> NetworkTraits:
    """`network` may be on the meta device."""
    own = [
        dict(layer.named_parameters(recurse=False))
        for layer in network.modules()
        if isinstance(layer, nn.Conv2d) or getattr(layer, "has_a_kernel", False)
    ]
    kernels = {weights["weight"] for weights in own if "weight" in weights}
    others = [weight for weight in network.parameters() if weight.dim() > 1 and weight not in kernels]
    parameters = max(1, count_parameters(network))
    return NetworkTraits(
        parameters=parameters,
        kernels=len(kernels),
        matrices=len(others),
        kernel_fraction=sum(kernel.numel() for kernel in kernels) / parameters,
        has_norms=any(_is_norm(layer) for layer in network.modules()),
        has_sync_batch_norm=any(isinstance(layer, nn.SyncBatchNorm) for layer in network.modules()),
        has_plain_kernels=all(weight.dim() != 4 for weight in others)
        and all(kernel.is_meta or bool(kernel.any()) for kernel in kernels),
        is_trained=is_trained,
    )


@torch.no_grad()
def bears_marks_of_training(network: nn.Module) -> bool:
    """Initialisers give a norm's scales one value, and draw a matrix's entries independently."""
    scales = [getattr(layer, "weight", None) for layer in network.modules() if _is_norm(layer)]
    # DCGAN's initialiser draws the scales, but like all others it leaves the shifts at zero.
    shifts = [getattr(layer, "bias", None) for layer in network.modules() if _is_norm(layer)]
    if any(
        _varies(scale) and (shift is None or _varies(shift))
        for scale, shift in zip(scales, shifts, strict=True)
    ):
        return True
    matrices = [weight.flatten(1) for weight in network.parameters() if weight.dim() > 1]
    large = [matrix for matrix in matrices if min(matrix.shape) >= _LEAST_SIDE][:_MATRICES_READ]
    read = [matrix[:_MOST_SIDE, : 4 * _MOST_SIDE].real.float() for matrix in large]
    # A fixed filter or a table of positions has structure too, but is a small part of a network.
    return 3 * sum(matrix.numel() for matrix in filter(_has_structure, read)) > sum(map(Tensor.numel, read))


def _varies(vector: Tensor | None) -> bool:
    return vector is not None and bool(vector.min() < vector.max())


def _has_structure(matrix: Tensor) -> bool:
    """Independent entries have no singular value beyond a known edge, and neighbours do not correlate."""
    scores = (matrix - matrix.mean()) / matrix.std()
    if not scores.isfinite().all():
        return False
    edge, neighbours = sum(side**0.5 for side in matrix.shape), scores[:, 1:] * scores[:, :-1]
    return bool(
        torch.linalg.matrix_norm(scores, 2) > _BEYOND_THE_EDGE * edge
        or neighbours.sum() > _BEYOND_CHANCE * neighbours.numel() ** 0.5
    )


def _is_norm(layer: nn.Module) -> bool:
    return is_batch_or_instance_norm(layer) or isinstance(layer, nn.GroupNorm | nn.LayerNorm | nn.RMSNorm)
