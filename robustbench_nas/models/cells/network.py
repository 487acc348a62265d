"""A network of cells. Final networks and the search's weight-sharing network are both of this kind."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import PluginError
from robustbench_nas.core.genotype import Genotype, NetworkSize
from robustbench_nas.models.cells.genotypes import with_depth
from robustbench_nas.ops.basic import spatial_mean
from robustbench_nas.ops.building import build_op
from robustbench_nas.ops.conv_bn import ConvBN
from robustbench_nas.ops.denoise import Denoise
from robustbench_nas.runtime.contiguous import avoid_known_faults
from robustbench_nas.runtime.recording import is_being_recorded

Edges = Sequence[tuple[int, nn.Module]]
"""The (source node, op) pairs that one node sums."""

_STEM_MULTIPLIER = 3


def edge_stride(reduction: bool, source: int) -> int:
    return 2 if reduction and source == 0 else 1


class CellNetwork(nn.Module):
    """Stem, cells and head, in channels-last layout. It takes normalised images.

    `nodes(cell_index, channels)` gives a cell's nodes. An op whose `active` attribute is false is skipped.
    """

    def __init__(
        self,
        info: DataInfo,
        size: NetworkSize,
        reductions: Sequence[bool],
        nodes: Callable[[int, int], Sequence[Edges]],
        denoise_after: Sequence[int] = (),
    ) -> None:
        super().__init__()
        channels = size.channels
        features = _STEM_MULTIPLIER * channels
        self.stem = ConvBN(info.channels, features, 3, stride=size.stem_stride)
        self.cells = nn.Sequential()
        for index, reduction in enumerate(reductions):
            channels *= 2 if reduction else 1
            cell = _Cell(features, channels, reduction, nodes(index, channels), index in denoise_after)
            self.cells.append(cell)
            features = cell.outputs
        self.head = nn.Linear(features, info.classes)
        self.to(memory_format=torch.channels_last)
        avoid_known_faults(self, ["mps"])  # On CUDA each op looks after itself.

    def forward(self, x: Tensor) -> Tensor:
        return self.head(spatial_mean(self.cells(self.stem(x))))


def cell_network(genotype: Genotype, size: NetworkSize, info: DataInfo) -> CellNetwork:
    genotype = with_depth(genotype, size.cells or len(genotype.cells))

    def nodes(index: int, channels: int) -> list[Edges]:
        cell = genotype.cells[index]
        return [
            [
                (edge.source, build_op(edge.op, channels, edge_stride(cell.reduction, edge.source)))
                for edge in node
            ]
            for node in cell.nodes
        ]

    reductions = [cell.reduction for cell in genotype.cells]
    return CellNetwork(info, size, reductions, nodes, genotype.denoise_after)


class _Cell(nn.Module):
    def __init__(
        self, inputs: int, channels: int, reduction: bool, nodes: Sequence[Edges], denoise: bool
    ) -> None:
        super().__init__()
        self.outputs = channels * len(nodes)
        self.entry = ConvBN(inputs, channels, 1)
        self.nodes = nn.ModuleList(_Node(edges, reduction) for edges in nodes)
        self.denoise = Denoise(self.outputs, 1) if denoise else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        states = [self.entry(x.relu())]
        for node in self.nodes:
            states.append(node(states))
        return self.denoise(
            torch.cat(states[1:], 1) if is_being_recorded() else _Concatenate.apply(*states[1:])
        )


class _Concatenate(torch.autograd.Function):
    """torch.cat along channels. Its gradients are dense: slices send batch norm down a slow path."""

    @staticmethod
    def forward(ctx: Any, *states: Tensor) -> Tensor:
        ctx.channels = states[0].shape[1]
        return torch.cat(states, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple(
            part.contiguous(memory_format=torch.channels_last) for part in gradient.split(ctx.channels, 1)
        )


class _Node(nn.Module):
    def __init__(self, edges: Edges, reduction: bool) -> None:
        super().__init__()
        self.reduction = reduction
        self.sources = [source for source, _ in edges]
        self.ops = nn.ModuleList(op for _, op in edges)

    def forward(self, states: list[Tensor]) -> Tensor:
        outputs = [
            _checked_output(op, states[source], edge_stride(self.reduction, source))
            for source, op in zip(self.sources, self.ops, strict=True)
            if getattr(op, "active", True)
        ]
        return reduce(torch.add, outputs)


def _checked_output(op: nn.Module, x: Tensor, stride: int) -> Tensor:
    """A wrong shape could broadcast in a node's sum and pass unseen."""
    output = op(x)
    wanted = (*x.shape[:2], -(-x.shape[2] // stride), -(-x.shape[3] // stride))
    if output.shape != wanted:
        raise PluginError(
            f"At stride {stride} an op must turn the shape {tuple(x.shape)} into {wanted}, "
            f"but this one gave {tuple(output.shape)}: {op}"
        )
    return output
