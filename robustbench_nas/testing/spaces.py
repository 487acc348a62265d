"""The contract of a search space."""

from functools import partial

import torch
from torch import nn

from robustbench_nas.core.component import Component
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.genotype import AnyGenotype, GenotypeNetwork, NetworkSize, SpaceGenotype
from robustbench_nas.models.genotype_networks import genotype_network
from robustbench_nas.models.layout import use_fastest_layout
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.searching.spaces.base import SearchSpace
from robustbench_nas.searching.spaces.opening import as_search_space
from robustbench_nas.testing.faults import Cases, Factory, require

_INFO = DataInfo(name="check", channels=3, height=32, width=32, classes=10, mean=(0.5,) * 3, std=(0.25,) * 3)
_MOST_CHOICES = 8


def cases(factory: Factory) -> Cases:
    for number in range(_MOST_CHOICES):
        case = f"option {number + 1} of each decision, on 32x32 colour images"
        yield case, partial(_builds, factory, number)


def _builds(factory: Factory, number: int) -> None:
    if number >= max(_opened(factory).choices):
        return
    genotype = _genotype(factory, number, 0)
    require(
        _genotype(factory, number, 1) == genotype,
        "the same choice gave another genotype, so a search cannot resume; draw nothing at random",
    )
    network, other = _network(factory, genotype), _network(factory, genotype)
    require(isinstance(network, nn.Module), f"it gave a {type(network).__name__}, not a torch.nn.Module")
    require(not {*network.parameters()} & {*other.parameters()}, "two of its networks share weights")
    use_fastest_layout(network, _INFO)
    x = torch.randn(2, 3, 32, 32, requires_grad=True)
    logits = network.train()(x)
    require(logits.shape == (2, 10), f"its network answers in the shape {tuple(logits.shape)}, not (2, 10)")
    logits.square().sum().backward()
    require(x.grad is not None and x.grad.any(), "no gradient reaches the images, which would blind attacks")
    other.load_state_dict(network.state_dict())
    require(
        torch.allclose(network.eval()(x), other.eval()(x), atol=1e-4),
        "a saved copy of its network computes something else; keep every tensor in a parameter or a buffer",
    )


def _opened(factory: Factory) -> SearchSpace:
    return as_search_space(factory(_INFO), Component(name=""))


def _genotype(factory: Factory, number: int, global_seed: int) -> AnyGenotype:
    with seeded_globals(global_seed):
        space = _opened(factory)
        return space.genotype([number % options for options in space.choices], 0)


def _network(factory: Factory, genotype: AnyGenotype) -> nn.Module:
    if isinstance(genotype, SpaceGenotype):
        return factory(_INFO).network(genotype.model_dump()["values"])
    return genotype_network(GenotypeNetwork(genotype=genotype, size=NetworkSize(channels=4, cells=3)), _INFO)
