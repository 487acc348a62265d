"""The network of DARTS (Liu, Simonyan and Yang 2019), without its auxiliary head and path dropout."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.genotype import DartsGenotype, NetworkSize
from robustbench_nas.ops import basic, convs
from robustbench_nas.ops.building import build_op
from robustbench_nas.ops.conv_bn import ConvBN
from robustbench_nas.runtime.contiguous import avoid_known_faults

_STEM_MULTIPLIER = 3


def _factorised_7x7(channels: int, stride: int) -> nn.Module:
    across = nn.Conv2d(channels, channels, (1, 7), (1, stride), (0, 3), bias=False)
    down = nn.Conv2d(channels, channels, (7, 1), (stride, 1), (3, 0), bias=False)
    return nn.Sequential(nn.ReLU(), across, down, nn.BatchNorm2d(channels))


_OPS: dict[str, Callable[[int, int], nn.Module]] = {
    "none": basic.Zero,
    "max_pool_3x3": lambda _, stride: nn.MaxPool2d(3, stride, 1),
    "avg_pool_3x3": lambda _, stride: basic.PaddedAvgPool(3, stride, 1, count_include_pad=False),
    "skip_connect": basic.skip,
    "sep_conv_3x3": convs.darts_separable_3x3,
    "sep_conv_5x5": convs.darts_separable_5x5,
    "sep_conv_7x7": convs.darts_separable_7x7,
    "dil_conv_3x3": convs.darts_dilated_3x3,
    "dil_conv_5x5": convs.darts_dilated_5x5,
    "conv_7x1_1x7": _factorised_7x7,
}


class DartsNetwork(nn.Module):
    """It takes normalised images. The cells at a third and at two thirds of the depth reduce."""

    def __init__(self, genotype: DartsGenotype, size: NetworkSize, info: DataInfo) -> None:
        super().__init__()
        assert size.cells is not None
        channels, after_reduction = size.channels, False
        earlier = last = _STEM_MULTIPLIER * channels
        self.stem = ConvBN(info.channels, last, 3, stride=size.stem_stride)
        self.cells = nn.ModuleList()
        for index in range(size.cells):
            reduction = index in (size.cells // 3, 2 * size.cells // 3)
            channels *= 2 if reduction else 1
            edges = genotype.reduce if reduction else genotype.normal
            joined = genotype.reduce_concat if reduction else genotype.normal_concat
            first = (
                basic.FactorisedReduction(earlier, channels) if after_reduction else _entry(earlier, channels)
            )
            self.cells.append(_Cell((first, _entry(last, channels)), edges, joined, channels, reduction))
            earlier, last, after_reduction = last, len(joined) * channels, reduction
        self.head = nn.Linear(last, info.classes)
        self.to(memory_format=torch.channels_last)
        avoid_known_faults(self, ["mps"])  # On CUDA each op looks after itself.

    def forward(self, x: Tensor) -> Tensor:
        earlier = last = self.stem(x)
        for cell in self.cells:
            earlier, last = last, cell(earlier, last)
        return self.head(basic.spatial_mean(last))


def _entry(inputs: int, channels: int) -> nn.Module:
    return nn.Sequential(nn.ReLU(), ConvBN(inputs, channels, 1))


class _Cell(nn.Module):
    def __init__(
        self,
        entries: Sequence[nn.Module],
        edges: Sequence[tuple[str, int]],
        joined: Sequence[int],
        channels: int,
        reduction: bool,
    ) -> None:
        super().__init__()
        self.entries, self.joined = nn.ModuleList(entries), joined
        self.sources = [source for _, source in edges]
        self.ops = nn.ModuleList(
            _OPS.get(op, partial(build_op, op))(channels, 2 if reduction and source < 2 else 1)
            for op, source in edges
        )

    def forward(self, *inputs: Tensor) -> Tensor:
        states = [entry(x) for entry, x in zip(self.entries, inputs, strict=True)]
        for edge in range(0, len(self.ops), 2):
            first, second = (self.ops[i](states[self.sources[i]]) for i in (edge, edge + 1))
            states.append(first + second)
        return torch.cat([states[node] for node in self.joined], 1)
