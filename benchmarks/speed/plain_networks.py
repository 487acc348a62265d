"""A genotype's network in plain PyTorch, with its weights in the order that rbnas's has them."""

import torch
from torch import Tensor, nn

from benchmarks.speed.plain_ops import Denoise, plain_op
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.genotype import Cell, Genotype


class PlainNetwork(nn.Module):
    """`cheap_order` is the one shortcut on offer: it multiplies the denoising product as rbnas does."""

    def __init__(self, genotype: Genotype, channels: int, info: DataInfo, cheap_order: bool = False) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(info.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(info.std).view(-1, 1, 1))
        features = 3 * channels
        layers = [nn.Conv2d(info.channels, features, 3, padding=1, bias=False), nn.BatchNorm2d(features)]
        for index, cell in enumerate(genotype.cells):
            channels *= 2 if cell.reduction else 1
            layers.append(_PlainCell(cell, features, channels))
            features = channels * len(cell.nodes)
            if index in genotype.denoise_after:
                layers.append(Denoise(features, 1))
        self.layers = nn.Sequential(
            *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, info.classes)
        )
        for module in self.modules():
            if isinstance(module, Denoise):
                module.cheap_order = cheap_order

    def forward(self, x: Tensor) -> Tensor:
        return self.layers((x - self.mean) / self.std)


class _PlainCell(nn.Module):
    def __init__(self, cell: Cell, inputs: int, channels: int) -> None:
        super().__init__()
        self.cell = cell
        self.entry = nn.Sequential(
            nn.ReLU(), nn.Conv2d(inputs, channels, 1, bias=False), nn.BatchNorm2d(channels)
        )
        self.nodes = nn.ModuleList(
            nn.ModuleList(
                plain_op(edge.op, channels, 2 if cell.reduction and edge.source == 0 else 1) for edge in edges
            )
            for edges in cell.nodes
        )

    def forward(self, x: Tensor) -> Tensor:
        states = [self.entry(x)]
        for edges, ops in zip(self.cell.nodes, self.nodes, strict=True):
            first, *rest = (op(states[edge.source]) for edge, op in zip(edges, ops, strict=True))
            states.append(sum(rest, first))
        return torch.cat(states[1:], 1)
