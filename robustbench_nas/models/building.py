"""From a model's name to an architecture, and from that to a network.

A model plugin is `factory(info, **options)`. Its network gets normalised images, unless it returns a
`Normalized` of its own.
"""

from functools import lru_cache
from pathlib import Path

import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from robustbench_nas.core.component import Component
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError, PluginError
from robustbench_nas.core.genotype import DartsGenotype, Genotype, GenotypeNetwork, NetworkSize, SpaceGenotype
from robustbench_nas.core.paths import user_path
from robustbench_nas.core.values import derive_seed
from robustbench_nas.models.cells.genotypes import with_depth
from robustbench_nas.models.cost import image_shape
from robustbench_nas.models.fine_tuning import frozen_layers, replace_last_layer
from robustbench_nas.models.genotype_files import SUFFIXES, read_genotype
from robustbench_nas.models.genotype_networks import genotype_network
from robustbench_nas.models.io.onnx_names import names_onnx
from robustbench_nas.models.layout import use_fastest_layout
from robustbench_nas.models.normalize import Normalized
from robustbench_nas.models.probing import misfit
from robustbench_nas.plugins import components, objects
from robustbench_nas.runtime.seeding import seeded_globals

Architecture = GenotypeNetwork | Component
LIBRARIES = ("timm", "torchvision", "hf", "robustbench")
_MOST_PARAMETERS, _MOST_TENSORS = 2 * 10**9, 20_000


def resolve_model(text: str, size: NetworkSize, base: Path = Path()) -> Architecture:
    """A model plugin with its options, or a genotype built at `size`."""
    if isinstance(text, str) and names_onnx(text):
        raise InputError(
            f"{text} is an ONNX file, which can be evaluated but not trained. In a grid, give its rows "
            "pretrained = true. In Python, open it with rb.load_model."
        )
    if not (isinstance(text, str) and names_a_genotype(text)):
        return components.resolve("models", text, base)
    genotype = objects.value_of(text) if objects.is_object(text) else read_genotype(user_path(text, base))
    if isinstance(genotype, GenotypeNetwork):
        size = genotype.size.model_copy(update=size.model_dump(exclude_unset=True))
        genotype = genotype.genotype
    if isinstance(genotype, Genotype):
        with_depth(genotype, size.cells or len(genotype.cells))  # This refuses an impossible depth early.
    return GenotypeNetwork(genotype=genotype, size=size.for_kind(type(genotype)))


def names_a_genotype(text: str) -> bool:
    if objects.is_object(text):
        return isinstance(objects.value_of(text), Genotype | DartsGenotype | SpaceGenotype | GenotypeNetwork)
    ends_in_an_option = "=" in text and components.names_a_plugin("models", text)
    return text.lower().endswith(SUFFIXES) and not ends_in_an_option


def build_model(
    architecture: Architecture,
    info: DataInfo,
    *,
    seed: int,
    new_head: bool = False,
    made: nn.Module | None = None,
) -> Normalized:
    """A new model that takes pixels in [0, 1]."""
    network = build_network(architecture, info, seed=seed, new_head=new_head, made=made)
    model = network if isinstance(network, Normalized) else Normalized(network, info.mean, info.std)
    model.image_shape, model.classes = image_shape(info), info.classes
    model.frozen = tuple(frozen_layers(model.model))
    return model


def build_network(
    architecture: Architecture,
    info: DataInfo,
    *,
    seed: int,
    check: bool = True,
    new_head: bool = False,
    made: nn.Module | None = None,
) -> nn.Module:
    """What the architecture itself makes, on the CPU, checked against the data, in its fastest layout.

    With `new_head`, a last layer for other classes gives way to one for the data's. A network that was `made`
    already is finished in place.
    """
    if _is_sized_by_options(architecture):
        _refuse_huge(architecture.model_dump_json(), info)
    with seeded_globals(derive_seed(seed, "initial weights")):
        network = unchecked_network(architecture, info) if made is None else made
        if isinstance(architecture, Component):
            name = f"The model {architecture.name!r}"
        elif isinstance(genotype := architecture.genotype, SpaceGenotype):
            name = f"The network of the space {objects.label(genotype.space.name)!r}"
        else:
            return network
        if not isinstance(network, nn.Module):
            raise InputError(f"{name} must be a torch.nn.Module, not {type(network).__name__}.")
        network.cpu()
        if new_head:
            replace_last_layer(network, info)
        # Weights of another precision fail on our images, and are tried again in float32.
        if check and misfit(network, info) and (reason := misfit(network.float(), info)):
            raise InputError(f"{name} does not fit {info.name}: {reason}.")
        use_fastest_layout(network, info, exact=check)
        return network


def _is_sized_by_options(architecture: Architecture) -> bool:
    if isinstance(architecture, Component):
        return not (
            architecture.is_users
            or components.is_users_code("models", architecture.name)
            or architecture.name in LIBRARIES
        )
    return (
        not isinstance(architecture.genotype, SpaceGenotype)
        and architecture.size.channels * (architecture.size.cells or 1) > 1000
    )


@lru_cache(256)
def _refuse_huge(architecture: str, info: DataInfo) -> None:
    """It is built without values first, since a mistyped size could take hours or all the memory."""
    sizes: list[int] = []

    def count(_module: nn.Module, _name: str, weight: Tensor | None) -> None:
        sizes.append(
            (sizes[-1] if sizes else 0)
            + (0 if weight is None or nn.parameter.is_lazy(weight) else weight.numel())
        )
        if sizes[-1] > _MOST_PARAMETERS or len(sizes) > _MOST_TENSORS:
            raise InputError(
                f"The network has over {_MOST_PARAMETERS:,} parameters, or over {_MOST_TENSORS:,} tensors. "
                "Make it narrower or less deep."
            )

    with (
        nn.modules.module.register_module_parameter_registration_hook(count),
        seeded_globals(0),
        torch.device("meta"),
    ):
        unchecked_network(TypeAdapter(Architecture).validate_json(architecture), info)


def unchecked_network(architecture: Architecture, info: DataInfo) -> nn.Module:
    if isinstance(architecture, GenotypeNetwork):
        return genotype_network(architecture, info)
    try:
        return components.create("models", architecture, info)
    except (InputError, PluginError):
        raise
    except Exception as error:
        raise PluginError(
            f"The model {architecture.name!r} failed: {type(error).__name__}: {error}"
        ) from error
