"""Refusing to guess in which order a model has a folder's classes."""

from pathlib import Path

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.paths import user_path
from robustbench_nas.data.datasets import Dataset, reading_of
from robustbench_nas.models.io.checkpoints import split_key
from robustbench_nas.models.io.files import read_header


def refuse_unknown_order(model: str, weights: Path | None, dataset: Dataset) -> None:
    """Any order suits a model that rbnas trained on these classes, since its file has their names."""
    if problem := reading_of(dataset).unknown_order:
        file = split_key(weights)[0] if weights else user_path(model)
        header = read_header(file) if file.is_file() else None
        if not header or set(header.data.class_names or ()).isdisjoint(dataset.info.class_names or ()):
            raise InputError(problem)
