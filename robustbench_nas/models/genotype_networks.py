"""From a genotype of any kind to its network."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from robustbench_nas.core.component import Component
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError, PluginError
from robustbench_nas.core.genotype import DartsGenotype, Genotype, GenotypeNetwork
from robustbench_nas.models.cells.darts import DartsNetwork
from robustbench_nas.models.cells.network import cell_network
from robustbench_nas.models.cost import count_multiply_adds, image_shape, widest
from robustbench_nas.plugins import components
from robustbench_nas.plugins.objects import label

_MOST_CHANNELS = 4096


def genotype_network(network: GenotypeNetwork, info: DataInfo) -> nn.Module:
    genotype, size = network.genotype, within_cap(network, info).size
    if isinstance(genotype, Genotype):
        return cell_network(genotype, size, info)
    if isinstance(genotype, DartsGenotype):
        return DartsNetwork(genotype, size.for_kind(DartsGenotype), info)
    with blamed_on(genotype.space, f" on {genotype.values}"):
        # The space gets a copy of the values, which it may change.
        return components.create("spaces", genotype.space, info).network(genotype.model_dump()["values"])


def within_cap(network: GenotypeNetwork, info: DataInfo) -> GenotypeNetwork:
    """`network`, with as many channels as its cap on multiply-adds allows, in place of that cap."""
    if (cap := network.size.max_multiply_adds) is None:
        return network

    def with_channels(channels: int) -> GenotypeNetwork:
        size = network.size.model_copy(update={"channels": channels, "max_multiply_adds": None})
        return network.model_copy(update={"size": size})

    def load(channels: int) -> float:
        with torch.device("meta"):
            outline = genotype_network(with_channels(channels), info)
        return count_multiply_adds(outline, image_shape(info)) / cap

    if not (channels := widest(load, _MOST_CHANNELS)):
        raise InputError(
            f"Even with one channel, this network has {load(1) * cap:,.0f} multiply-adds. "
            "Raise network.max_multiply_adds."
        )
    return with_channels(channels)


@contextmanager
def blamed_on(space: Component, case: str = "") -> Iterator[None]:
    try:
        yield
    except (InputError, PluginError):
        raise
    except Exception as error:
        raise PluginError(
            f"The space {label(space.name)!r} failed{case}: {type(error).__name__}: {error}"
        ) from error
