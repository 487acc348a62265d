"""Opening the data and models that a spec names, and checking that they are what was planned."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from robustbench_nas.core.component import Component
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError
from robustbench_nas.data.datasets import Dataset, load_split, open_dataset
from robustbench_nas.data.images import Images
from robustbench_nas.data.overlap import rows_not_in
from robustbench_nas.models.io.loading import identity_of, open_model
from robustbench_nas.plugins.components import is_users_code, trust
from robustbench_nas.runtime.torch_internals import leaves_of
from robustbench_nas.stages.specs import DataRef, GivenModel, ModelStage, read_spec
from robustbench_nas.store.run_folder import RunFolder


def open_data(data: DataRef, data_dir: Path | None) -> tuple[DataInfo, Images]:
    dataset = open_dataset(data.dataset, data_dir)
    if data.fingerprint not in dataset.by_fingerprint:
        images = load_split(dataset, data.split, data.limit)
        if data.without_test_images:
            images = images.subset(rows_not_in(load_split(dataset, "test", None), images))
        if images.fingerprint() != data.fingerprint:
            raise InputError(
                f"The data {dataset.info.name!r} changed after the run was planned. Run it again."
            )
        dataset.by_fingerprint[data.fingerprint] = images
    return dataset.info, dataset.by_fingerprint[data.fingerprint]


def open_given(given: GivenModel, dataset: Dataset) -> tuple[nn.Module, str]:
    """Returns a user's model, and a fingerprint of its weights, its normalisation and its architecture."""
    weights = Path(given.weights) if given.weights else None
    model = open_model(
        given.name, dataset=dataset, weights=weights, mean=given.mean, std=given.std, size=given.size
    )
    hasher = hashlib.sha256(identity_of(given.name, weights, given.size).encode())
    hasher.update(repr((given.mean, given.std, [type(part).__name__ for part in model.modules()])).encode())
    # Other machines round a computed buffer otherwise. The trace of the user's code covers its own.
    computed = {
        getattr(part, name) for part in model.modules() for name in getattr(part, "rbnas_computed", ())
    }
    buffers = () if is_users_code("models", given.name) else model.buffers()
    stored = (buffer for buffer in buffers if buffer not in computed)
    for tensor in (*model.parameters(), *stored, *_packed_weights(model)):
        hasher.update(tensor.detach().flatten().view(torch.uint8).numpy().data)
    return model, hasher.hexdigest()[:16]


def _packed_weights(model: nn.Module) -> list[Tensor]:
    """Returns the weights of quantised layers, which keep them in neither parameters nor buffers."""
    tensors = [leaf for leaf in leaves_of(model.state_dict()) if isinstance(leaf, Tensor)]
    is_quantised = any(tensor.is_quantized for tensor in tensors)
    return [tensor.dequantize() for tensor in tensors] if is_quantised else []


def trust_parts(space: Component | None, op_names: Sequence[str], ops: Sequence[Component]) -> None:
    if space:
        trust("spaces", [space.name], [space])
    trust("ops", op_names, ops)


def finished_model(run: RunFolder, key: str, data_dir: Path | None) -> nn.Module:
    return cast(ModelStage, read_spec(run, key)).model(run, data_dir)
