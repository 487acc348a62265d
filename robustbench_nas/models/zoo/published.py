"""The networks that the ABanditNAS paper found on CIFAR-10, laid out as its release has them."""

from collections.abc import Sequence
from typing import Literal

from torch import nn

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.genotype import Cell, Edge, Genotype, NetworkSize
from robustbench_nas.core.values import Count
from robustbench_nas.models.cells.network import cell_network

_CELLS = (
    (("dil3", 0), ("gabor", 1), ("sep3", 2), ("denoise", 1)),
    (("avg3", 0), ("gabor", 0), ("sep5", 2), ("dil3", 1)),
    (("dil3", 0), ("max3", 0), ("dil5", 0), ("sep5", 3)),
    (("denoise", 0), ("sep5", 1), ("avg3", 2), ("dil3", 3)),
    (("denoise", 0), ("sep5", 1), ("sep3", 1), ("avg3", 3)),
    (("gabor", 0), ("dil3", 0), ("denoise", 1), ("avg3", 2)),
)


def _laid_out(order: Sequence[int]) -> Genotype:
    depth = len(order)
    cells = tuple(
        Cell(
            reduction=position in (depth // 3, 2 * depth // 3),
            nodes=tuple((Edge(op=op, source=source),) for op, source in _CELLS[index]),
        )
        for position, index in enumerate(order)
    )
    return Genotype(cells=cells, denoise_after=(depth // 4, 2 * depth // 4, 3 * depth // 4))


SIX_CELLS = _laid_out(range(6))
TEN_CELLS = _laid_out((0, 0, 1, 1, 2, 3, 3, 4, 5, 5))


def abanditnas_6(info: DataInfo, *, channels: Count = 48, stem_stride: Literal[1, 2] = 1) -> nn.Module:
    """The published ABanditNAS network of six cells."""
    return cell_network(SIX_CELLS, NetworkSize(channels=channels, stem_stride=stem_stride), info)


def abanditnas_6_larger(
    info: DataInfo, *, channels: Count = 100, stem_stride: Literal[1, 2] = 1
) -> nn.Module:
    """The published ABanditNAS network of six wider cells."""
    return cell_network(SIX_CELLS, NetworkSize(channels=channels, stem_stride=stem_stride), info)


def abanditnas_10(info: DataInfo, *, channels: Count = 48, stem_stride: Literal[1, 2] = 1) -> nn.Module:
    """The published ABanditNAS network of ten cells."""
    return cell_network(TEN_CELLS, NetworkSize(channels=channels, stem_stride=stem_stride), info)
