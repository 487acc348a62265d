"""The public ways to make and to reload a model."""

import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.genotype import GenotypeNetwork, NetworkSize, SpaceGenotype
from robustbench_nas.core.paths import user_path
from robustbench_nas.data.datasets import open_dataset, resolve_dataset
from robustbench_nas.data.in_memory import in_memory
from robustbench_nas.models.building import build_model, resolve_model
from robustbench_nas.models.io.files import read_header
from robustbench_nas.models.io.restoring import restore
from robustbench_nas.plugins.components import in_a_file, is_users_code, locate, resolve, trust
from robustbench_nas.plugins.objects import is_object, label, named
from robustbench_nas.plugins.registry import Kind


def create_model(name: Any, *, dataset: Any, seed: int = 0) -> nn.Module:
    """A new model for `dataset`'s images and classes. It takes pixels in [0, 1] and normalises inside.

    `name` is a model's name, a genotype file, `file.py:name`, or what `rb.search` found.

    >>> rb.create_model("lenet:width=0.25", dataset="digits")(images).shape[1]
    10
    """
    model, data = (os.fspath(value) if isinstance(value, os.PathLike) else value for value in (name, dataset))
    model = named("models", model)
    data = data if isinstance(data, str) else named("datasets", in_memory(data, "train"))
    architecture = resolve_model(model, NetworkSize())
    return build_model(
        architecture, open_dataset(resolve_dataset(data), None).info, seed=operator.index(seed)
    )


def read_model(path: str | os.PathLike[str], *, plugins: Sequence[Any] = ()) -> nn.Module:
    """The model in a file that rbnas wrote. Only `plugins` may run code of the user's."""
    file = user_path(path)
    header = read_header(file)
    if header is None:
        raise InputError(
            f"{file} is not a model file of rbnas, so it doesn't say which network it is for. "
            "Name the network too: rbnas evaluate file.py:factory --weights FILE."
        )
    given = [named("models", plugin) for plugin in ([plugins] if isinstance(plugins, str) else plugins)]
    architecture = header.architecture
    if header.defense:
        _trust_given("defenses", header.defense.name, given)
    if isinstance(architecture, GenotypeNetwork):
        for op in architecture.ops:
            _trust_given("ops", op, given)
        if isinstance(architecture.genotype, SpaceGenotype):
            _trust_given("spaces", architecture.genotype.space.name, given)
    elif is_users_code("models", name := architecture.name) and not _trust_given("models", name, given):
        command = "" if is_object(name) else f"rbnas evaluate {name} --weights {file}, or "
        raise InputError(
            f"{file} holds the weights of {label(name)!r}, and a model file may not run code. "
            f"If you trust that code, name it: {command}rb.load_model(FILE, plugins=[...]), or "
            "--plugin in rbnas export."
        )
    return restore(file, header, architecture)


def _trust_given(kind: Kind, stored: str, given: Sequence[str]) -> bool:
    """Let the name `stored` stand for the plugin of that name among those `given`, if there is one."""
    parts = in_a_file(kind, stored)
    name = f"{Path(parts['file']).name}:{parts['name']}" if parts else stored
    for text in given:
        if is_users_code(kind, text) and (component := locate(kind, text)[0]).name == name:
            if parts and parts["options"]:  # A genotype keeps an op's options in its name.
                component = resolve(kind, f"{text}:{parts['options']}")
            trust(kind, [stored], [component])
            return True
    return False
