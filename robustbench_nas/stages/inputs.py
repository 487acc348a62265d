"""Opening the data and models that a spec names, and checking that they are what was planned."""

import hashlib
from pathlib import Path

import torch
from torch import Tensor, nn

from robustbench_nas.core.component import Component
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.genotype import GenotypeNetwork
from robustbench_nas.core.results import ModelResult, SearchResult
from robustbench_nas.data.datasets import Dataset, load_split, open_dataset
from robustbench_nas.data.images import Images
from robustbench_nas.data.overlap import rows_not_in
from robustbench_nas.models.building import Architecture
from robustbench_nas.models.io.files import read_header
from robustbench_nas.models.io.loading import identity_of, open_model
from robustbench_nas.models.io.restoring import restore
from robustbench_nas.plugins.components import trust
from robustbench_nas.runtime.torch_internals import leaves_of
from robustbench_nas.stages.specs import (
    SPEC,
    CandidateSpec,
    ChosenSpec,
    DataRef,
    EpochSpec,
    GivenModel,
    LoadSpec,
    ScoresSpec,
    SearchedNetwork,
    SearchSpec,
    Spec,
    TrainSpec,
    TrialSpec,
)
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
    computed = {
        getattr(part, name) for part in model.modules() for name in getattr(part, "rbnas_computed", ())
    }
    stored = (buffer for buffer in model.buffers() if buffer not in computed)
    for tensor in (*model.parameters(), *stored, *_packed_weights(model)):
        hasher.update(tensor.detach().flatten().view(torch.uint8).numpy().data)
    return model, hasher.hexdigest()[:16]


def _packed_weights(model: nn.Module) -> list[Tensor]:
    """Returns the weights of quantised layers, which keep them in neither parameters nor buffers."""
    tensors = [leaf for leaf in leaves_of(model.state_dict()) if isinstance(leaf, Tensor)]
    is_quantised = any(tensor.is_quantized for tensor in tensors)
    return [tensor.dequantize() for tensor in tensors] if is_quantised else []


def read_spec(run: RunFolder, key: str) -> Spec:
    """Reads a stage's spec. From here on, genotypes and model files may name the user's plugins in it."""
    spec = SPEC.validate_json(run.stage(key).spec_file.read_bytes())
    trust_all(run, spec)
    return spec


def trust_all(run: RunFolder, spec: Spec) -> None:
    """Trusts the plugins of `spec`, and of the search that it rests on."""
    trust_plugins(spec)
    if (training := a_training_of(spec)) and isinstance(training.network, SearchedNetwork):
        read_spec(run, training.network.search)


def a_training_of(spec: Spec) -> TrainSpec | None:
    """Candidates differ only in settings and options, so the first stands for all."""
    if isinstance(spec, ChosenSpec):
        return spec.trainings[0]
    return spec.training if isinstance(spec, CandidateSpec) else spec if isinstance(spec, TrainSpec) else None


def trust_plugins(spec: Spec) -> None:
    spec = spec.search if isinstance(spec, ScoresSpec) else a_training_of(spec) or spec
    if not isinstance(spec, SearchSpec | TrialSpec | TrainSpec):
        return
    if spec.space:
        trust("spaces", [spec.space.name], [spec.space])
    if isinstance(spec, TrainSpec):
        trust("defenses", [spec.defense.name], [spec.defense])
    if isinstance(spec, SearchSpec):
        trust("ops", spec.settings.ops if spec.ops else (), spec.ops)
    elif isinstance(spec.network, GenotypeNetwork):
        trust("ops", spec.network.ops, spec.ops)


def architecture_of(run: RunFolder, network: SearchedNetwork | GenotypeNetwork | Component) -> Architecture:
    if not isinstance(network, SearchedNetwork):
        return network
    record = run.stage(network.search).record()
    if record is None or not isinstance(record.result, SearchResult):
        raise InputError(f"The result of {network.search} is gone. Run the command again.")
    return GenotypeNetwork(genotype=record.result.genotype, size=network.size)


def finished_model(run: RunFolder, key: str, data_dir: Path | None) -> nn.Module:
    """Returns the model of the train or load stage `key`."""
    spec = read_spec(run, key)
    if isinstance(spec, LoadSpec):
        model, fingerprint = open_given(spec.path, open_dataset(spec.data.dataset, data_dir))
        if fingerprint != spec.fingerprint:
            raise InputError(f"The model {spec.path.name} changed after the run was planned. Run it again.")
        return model
    if isinstance(spec, EpochSpec):
        spec = read_spec(run, spec.training)
    if isinstance(spec, ChosenSpec):
        record = run.stage(key).record()
        if not (record and isinstance(record.result, ModelResult) and record.result.selection):
            raise InputError(f"The result of {key} is gone. Run the command again.")
        spec = spec.trainings[spec.labels.index(record.result.selection.winner)]
    assert isinstance(spec, TrainSpec)
    return restored_model(run.stage(key).model_file, spec)


def restored_model(file: Path, spec: TrainSpec) -> nn.Module:
    if (header := read_header(file)) is None:
        raise InputError(f"{file} is damaged. Delete it, and run the command again.")
    # The file knows its own genotype, even if the search has since been run again on other hardware, and the
    # channels that a cap came to.
    network = spec.network
    if isinstance(network, SearchedNetwork) or (
        isinstance(network, GenotypeNetwork) and network.size.max_multiply_adds
    ):
        network = header.architecture
    return restore(file, header, network)
