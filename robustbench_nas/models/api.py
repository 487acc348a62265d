"""The public ways to make and to reload a model."""

import operator
import os

from torch import nn

from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.genotype import NetworkSize
from robustbench_nas.core.paths import user_path
from robustbench_nas.data.datasets import open_dataset, resolve_dataset
from robustbench_nas.models.building import build_model, resolve_model
from robustbench_nas.models.io.files import read_header
from robustbench_nas.models.io.restoring import restore


def create_model(name: str, *, dataset: str, seed: int = 0) -> nn.Module:
    """A new model for `dataset`'s images and classes. It takes pixels in [0, 1] and normalises inside."""
    architecture = resolve_model(name, NetworkSize())
    return build_model(
        architecture, open_dataset(resolve_dataset(dataset), None).info, seed=operator.index(seed)
    )


def load_model(path: str | os.PathLike[str]) -> nn.Module:
    """The model in a file that rbnas wrote, on the CPU, in eval mode. It takes pixels in [0, 1]."""
    file = user_path(path)
    header = read_header(file)
    if header is None:
        raise InputError(
            f"{file} is not a model file of rbnas, so it doesn't say which network it is for. "
            "Name the network too: rbnas evaluate file.py:factory --weights FILE."
        )
    architecture = header.architecture
    if isinstance(architecture, Component) and (architecture.path or ".py:" in architecture.name):
        raise InputError(
            f"{file} holds the weights of {architecture.name!r}, and a model file may not run Python files. "
            f"If you trust that file, name it: rbnas evaluate {architecture.name} --weights {file}"
        )
    return restore(file, header, architecture)
