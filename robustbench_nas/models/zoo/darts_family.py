"""Networks that others found in the space of DARTS, as their papers list the cells."""

from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import Field
from torch import nn

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.genotype import DartsGenotype, DartsOp, NetworkSize
from robustbench_nas.core.values import Count
from robustbench_nas.models.cells.darts import DartsNetwork

_OPS: dict[str, DartsOp] = {
    "max": "max_pool_3x3",
    "avg": "avg_pool_3x3",
    "skip": "skip_connect",
    "sep3": "sep_conv_3x3",
    "sep5": "sep_conv_5x5",
    "sep7": "sep_conv_7x7",
    "dil3": "dil_conv_3x3",
}


def _genotype(normal: str, reduce: str, first_joined_in_reduce: int = 2) -> DartsGenotype:
    """Each cell is written as its edges, OP:SOURCE."""
    normal_edges, reduce_edges = (
        tuple((_OPS[op], int(source)) for op, source in (edge.split(":") for edge in cell.split()))
        for cell in (normal, reduce)
    )
    end = 2 + len(normal_edges) // 2
    return DartsGenotype(
        normal=normal_edges,
        normal_concat=tuple(range(2, end)),
        reduce=reduce_edges,
        reduce_concat=tuple(range(first_joined_in_reduce, end)),
    )


GENOTYPES = {
    "darts": _genotype(
        "sep3:0 sep3:1 sep3:0 sep3:1 sep3:1 skip:0 skip:0 dil3:2",
        "max:0 max:1 skip:2 max:1 max:0 skip:2 skip:2 max:1",
    ),
    "advrush": _genotype(
        "sep3:1 sep3:0 sep5:0 sep3:1 sep3:1 sep3:0 skip:0 sep3:1",
        "sep3:0 sep3:1 skip:0 dil3:2 skip:0 avg:1 skip:0 skip:2",
    ),
    "racl": _genotype(
        "sep3:0 sep3:1 sep5:0 skip:1 sep3:0 skip:3 sep3:3 skip:4",
        "sep3:0 sep5:1 avg:0 dil3:1 sep3:0 sep5:1 sep3:2 dil3:3",
    ),
    "nasnet-a": _genotype(
        "sep5:1 sep3:0 sep5:0 sep3:0 avg:1 skip:0 avg:0 avg:0 sep3:1 skip:1",
        "sep5:1 sep7:0 max:1 sep7:0 avg:1 sep5:0 skip:3 avg:2 sep3:2 max:1",
        first_joined_in_reduce=4,
    ),
}


def _factory(name: str, source: str) -> Callable[..., nn.Module]:
    def factory(
        info: DataInfo,
        *,
        channels: Count = 36,
        cells: Annotated[Count, Field(le=64)] = 20,
        stem_stride: Literal[1, 2] = 1,
    ) -> nn.Module:
        size = NetworkSize(channels=channels, cells=cells, stem_stride=stem_stride)
        return DartsNetwork(GENOTYPES[name], size, info)

    factory.__doc__ = source
    return factory


darts = _factory("darts", "The second-order find of DARTS (Liu, Simonyan and Yang 2019).")
advrush = _factory("advrush", "AdvRush (Mok et al. 2021).")
racl = _factory("racl", "RACL (Dong et al. 2020).")
nasnet_a = _factory("nasnet-a", "NASNet-A (Zoph et al. 2018), in the form that DARTS gave it.")
