"""Trying the user's plugins while a run is planned, to find the files that their results depend on."""

import hashlib
from collections.abc import Callable, Iterable

import torch

from robustbench_nas.core.component import Component, UsedFile
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.genotype import GenotypeNetwork, SpaceGenotype
from robustbench_nas.models.building import Architecture, build_network
from robustbench_nas.plugins.components import create, in_a_file, is_users_code, trusted, with_files_read
from robustbench_nas.plugins.objects import is_object
from robustbench_nas.plugins.registry import KINDS, Kind
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.searching.spaces.opening import as_search_space


def with_its_files(kind: Kind, component: Component) -> Component:
    def make() -> Iterable[UsedFile]:
        create(kind, component, *KINDS[kind].trial_arguments)
        return ()

    return _tried(kind, component, make)


def with_starting_weights(architecture: Architecture, info: DataInfo) -> Architecture:
    def build() -> Iterable[UsedFile]:
        # Some readers of weights open their file outside Python. What they load doesn't change with the seed.
        pairs = zip(
            *(build_network(architecture, info, seed=seed, check=False).parameters() for seed in (0, 1)),
            strict=False,
        )
        loaded = [one.detach() for one, other in pairs if torch.equal(one, other) and one.min() != one.max()]
        hasher = hashlib.sha256()
        for weight in loaded:
            hasher.update(weight.flatten().view(torch.uint8).numpy().data)
        return [UsedFile(name="the starting weights", digest=hasher.hexdigest()[:16])] if loaded else []

    if not isinstance(architecture, Component):
        if not (
            isinstance(genotype := architecture.genotype, SpaceGenotype) and (space := space_of(architecture))
        ):
            return architecture
        space = space_with_its_files(space.model_copy(update={"options": genotype.space.options}), info)
        return architecture.model_copy(
            update={"genotype": SpaceGenotype(space=space, values=genotype.values)}
        )
    if is_object(architecture.name):
        return architecture  # Its fingerprint covers its files.
    return _tried("models", architecture, build)


def space_of(network: object) -> Component | None:
    """The space that builds the network, with the path of its file if it has one."""
    if not (isinstance(network, GenotypeNetwork) and isinstance(network.genotype, SpaceGenotype)):
        return None
    space = network.genotype.space
    return trusted("spaces", space.name) if is_users_code("spaces", space.name) else space


def space_with_its_files(space: Component, info: DataInfo) -> Component:
    """One network is built too, since a space may read its files only then."""

    def use() -> Iterable[UsedFile]:
        plugin = create("spaces", space, info)
        genotype = as_search_space(plugin, space).drawn(0)
        if isinstance(genotype, SpaceGenotype):
            plugin.network(genotype.model_dump()["values"])
        return ()

    return _tried("spaces", space, use)


def _tried(kind: Kind, component: Component, use: Callable[[], Iterable[UsedFile]]) -> Component:
    if not (component.uses or in_a_file(kind, component.name)):
        return component

    def tolerant() -> Iterable[UsedFile]:
        try:
            with seeded_globals(0):
                return use()
        except InputError:
            if kind == "models":
                raise
        except (Exception, SystemExit):
            pass  # A broken plugin fails its own stages, and not the whole plan.
        return ()

    return with_files_read(kind, component, tolerant)
