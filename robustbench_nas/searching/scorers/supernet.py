"""The weight-sharing network: every op on every edge, of which a trial runs a few."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor, nn

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.genotype import Genotype
from robustbench_nas.models.cells.network import CellNetwork, edge_stride
from robustbench_nas.models.normalize import Normalized
from robustbench_nas.ops.building import build_op
from robustbench_nas.searching.settings import SearchSettings


class _SharedEdge(nn.Module):
    def __init__(self, ops: Sequence[str], channels: int, stride: int) -> None:
        super().__init__()
        self.ops = nn.ModuleList(build_op(name, channels, stride) for name in ops)
        self.active = False
        self.chosen: int | None = 0

    def forward(self, x: Tensor) -> Tensor:
        if self.chosen is None:
            return reduce(torch.add, (op(x) for op in self.ops)) / len(self.ops)
        return self.ops[self.chosen](x)


class Supernet(nn.Module):
    def __init__(self, info: DataInfo, settings: SearchSettings) -> None:
        super().__init__()
        self._ops = settings.ops
        self._edges: dict[tuple[int, int, int], _SharedEdge] = {}
        reductions = [cell in settings.reductions for cell in range(settings.cells)]

        def edge(cell: int, node: int, source: int, channels: int) -> tuple[int, nn.Module]:
            shared = _SharedEdge(settings.ops, channels, edge_stride(reductions[cell], source))
            self._edges[cell, node, source] = shared
            return source, shared

        def nodes(cell: int, channels: int) -> list[list[tuple[int, nn.Module]]]:
            return [
                [edge(cell, node, source, channels) for source in range(node)]
                for node in range(1, settings.nodes + 1)
            ]

        self.network = Normalized(CellNetwork(info, settings.size(), reductions, nodes), info.mean, info.std)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                # Running statistics would describe the networks of earlier trials, not this one.
                module.track_running_stats = False
                module.running_mean = module.running_var = module.num_batches_tracked = None

    def select(self, genotype: Genotype) -> None:
        for shared in self._edges.values():
            shared.active = False
        for index, cell in enumerate(genotype.cells):
            for node, edges in enumerate(cell.nodes, start=1):
                for edge in edges:
                    shared = self._edges[index, node, edge.source]
                    shared.active, shared.chosen = True, self._ops.index(edge.op)

    def select_all(self) -> None:
        """Run every op on every edge, so that a check of the device covers all that any trial can run."""
        for shared in self._edges.values():
            shared.active, shared.chosen = True, None

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)
