"""Opening a trained model for evaluation, whatever form it comes in."""

import logging
import sys
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from robustbench_nas.core.component import Component
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.digests import file_digest
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.genotype import NetworkSize
from robustbench_nas.core.paths import user_path
from robustbench_nas.core.results import ResultWarning
from robustbench_nas.core.warning_codes import Code
from robustbench_nas.data.datasets import Dataset, reading_of
from robustbench_nas.data.reading.class_names import matched
from robustbench_nas.data.reading.described import Reading
from robustbench_nas.models.api import read_model
from robustbench_nas.models.borrowing import set_eval_mode
from robustbench_nas.models.building import LIBRARIES, Architecture, build_network, resolve_model
from robustbench_nas.models.class_order import refuse_unknown_order
from robustbench_nas.models.io.checkpoints import how_to_run_program, split_key
from robustbench_nas.models.io.files import Header, read_header
from robustbench_nas.models.io.onnx_models import read_onnx
from robustbench_nas.models.io.onnx_names import names_onnx, onnx_name
from robustbench_nas.models.io.restoring import restore
from robustbench_nas.models.io.untrained import untrained_warnings, weight_that_differs
from robustbench_nas.models.io.weights import Loaded, Mismatch, fill
from robustbench_nas.models.layout import use_fastest_layout
from robustbench_nas.models.normalize import Normalized, PerChannel
from robustbench_nas.models.outputs import refuse_rival_scores, score_tables
from robustbench_nas.models.probing import count_classes, misfit, normalises
from robustbench_nas.models.zoo import robustbench
from robustbench_nas.plugins import components
from robustbench_nas.plugins.objects import is_object
from robustbench_nas.plugins.registry import find

_CHECKPOINT_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".tar")
_IMAGENET_CLASSES = 1000
log = logging.getLogger("robustbench_nas")


def open_model(
    text: str,
    *,
    dataset: Dataset,
    weights: Path | None,
    mean: PerChannel | None,
    std: PerChannel | None,
    size: NetworkSize,
) -> nn.Module:
    """A model with real weights, in eval mode, that takes `dataset`'s pixels in [0, 1].

    Its attribute `rbnas_warnings` lists the reasons to doubt that it, or the data, was read as meant.
    """
    refuse_unknown_order(text, weights, dataset)
    info, reading = dataset.info, reading_of(dataset)
    request = _Request(text, weights, mean, std, size)
    try:
        model = _by_class_names(request, info) or request.open(info)
    except Mismatch as error:
        model = _with_more_classes(request, error, info, reading)
    set_eval_mode(model)
    own = getattr(model, "rbnas_warnings", [])
    # TorchScript modules refuse new attributes, but not new entries here.
    vars(model)["rbnas_warnings"] = [*own, *request.warnings, *reading.warnings]
    return model


def identity_of(text: str, weights: Path | None, size: NetworkSize) -> str:
    """What settles a model apart from its tensors: options and versions, and no path."""
    if names_onnx(text):
        name = onnx_name(text)
        return repr((file_digest(name.file), name.order))
    if _names_a_checkpoint(text):
        return repr(read_header(user_path(text)))
    architecture = resolve_model(text, size)
    if isinstance(architecture, Component):
        architecture = architecture.without_paths()
    return architecture.model_dump_json(exclude={"path"}) + repr(
        weights and read_header(split_key(weights)[0])
    )


@dataclass
class _Request:
    """A model as the user has named it."""

    text: str
    weights: Path | None
    mean: PerChannel | None
    std: PerChannel | None
    size: NetworkSize
    warnings: list[ResultWarning] = field(default_factory=list)

    def open(self, info: DataInfo) -> nn.Module:
        """It raises `Mismatch` unless the model has just the classes of `info`."""
        self.warnings = []
        if not (names_onnx(self.text) or _names_a_checkpoint(self.text)):
            return self._from_architecture(resolve_model(self.text, self.size), info)
        if self.weights:
            raise InputError(
                f"{self.text} is a file of weights itself. Name a network, or leave --weights out."
            )
        if names_onnx(self.text):
            return self._from_onnx(info)
        return self._normalised_as_asked(_from_model_file(user_path(self.text), info), info)

    @property
    def _gives_normalisation(self) -> bool:
        return self.mean is not None or self.std is not None

    def _from_architecture(self, architecture: Architecture, info: DataInfo) -> nn.Module:
        file = split_key(self.weights)[0] if self.weights else None
        if file and (header := read_header(file)):
            return self._normalised_as_asked(_with_our_weights(architecture, header, file, info), info)
        if isinstance(architecture, Component) and architecture.name == robustbench.NAME:
            return self._from_robustbench(architecture, info)
        is_from_library = isinstance(architecture, Component) and architecture.name in LIBRARIES
        if is_from_library and not self.weights:
            assert isinstance(architecture, Component)
            architecture = _pretrained(architecture, info)
        model = self._checked(build_network(architecture, info, seed=0, check=False), info)
        loaded = Loaded()
        if self.weights:
            loaded = fill(model, self.weights, info.channels)
        elif not is_from_library:
            self._refuse_random_weights(model, build_network(architecture, info, seed=1, check=False))
        self.warnings += loaded.warnings
        if not is_object(self.text):  # A module gets the same warnings as it does in memory.
            self.warnings += untrained_warnings(model, self.text)
        if (
            self._gives_normalisation
            and isinstance(model, Normalized)
            and (is_from_library or _is_plain(model))
        ):
            model = model.model
        model = self._normalised_as_asked(self._normalised_as_stored(model, loaded, info), info)
        if not (
            _is_users_code(architecture) or isinstance(model, Normalized) or normalises(model, _shape(info))
        ):
            log.warning(
                "%s gets plain pixels. If it was trained on normalised ones, give --mean and --std.",
                self.text,
            )
        return model

    def _from_onnx(self, info: DataInfo) -> nn.Module:
        model = self._normalised_as_asked(read_onnx(onnx_name(self.text), _shape(info)), info)
        if not self._gives_normalisation:
            log.warning("%s gets pixels in [0, 1]. If it takes others, give --mean and --std.", self.text)
        return model

    def _from_robustbench(self, architecture: Component, info: DataInfo) -> nn.Module:
        if self._gives_normalisation:
            raise InputError(f"{self.text} has its own normalisation. Leave mean and std out.")
        entry = robustbench.find_entry(architecture.options["name"], architecture.options["norm"], info)
        model = robustbench.published_model(entry, self.weights and user_path(self.weights))
        use_fastest_layout(model, info)
        if info.name == entry.dataset:
            vars(model)["rbnas_published"] = entry
        return model

    def _checked(self, network: nn.Module, info: DataInfo) -> nn.Module:
        classes = count_classes(network, info)
        if classes is None:
            raise InputError(f"{self.text} does not fit {info.name}: {misfit(network, info, exact=False)}.")
        # A model that answers with class indices seems to have one class more than it is asked about.
        if classes != info.classes and classes == count_classes(network, _with_classes(info, classes)):
            raise Mismatch(
                f"{self.text} does not fit {info.name}: it has {classes} classes, not {info.classes}.",
                classes,
            )
        return network

    def _refuse_random_weights(self, first: nn.Module, second: nn.Module) -> None:
        """A factory may load its own weights. If they change with the seed, it didn't."""
        if name := weight_that_differs(first, second):
            raise InputError(
                f"{self.text} has random weights ({name}, for one). Give trained ones with --weights."
            )

    def _normalised_as_stored(self, model: nn.Module, loaded: Loaded, info: DataInfo) -> nn.Module:
        stored = loaded.normalisation or (None if self._gives_normalisation else loaded.noted_normalisation)
        if stored is None:
            return model
        keys, network = " and ".join(stored.keys), model.model if isinstance(model, Normalized) else model
        is_another_size = max(len(stored.mean), len(stored.std)) not in (1, info.channels)
        if not loaded.is_our_layout and (is_another_size or normalises(network, _shape(info))):
            if loaded.normalisation:
                reason = (
                    "the images have other channels" if is_another_size else "the model normalises by itself"
                )
                message = f"The checkpoint's {keys} were not used, since {reason}."
                self.warnings.append(Code.UNUSED_WEIGHTS(message))
            return model
        if stored.was_for_bytes or not loaded.normalisation:
            message = f"Images were normalised with the checkpoint's {keys}."
            if stored.was_for_bytes:
                message += " They were taken to be for pixels from 0 to 255."
            if not loaded.normalisation:
                message += " If the model takes plain pixels, give --mean 0 --std 1."
            self.warnings.append(Code.STORED_NORMALISATION(message))
        normalised = model if isinstance(model, Normalized) else Normalized(model, None, None)
        normalised.mean, normalised.std = stored.mean, stored.std
        return normalised

    def _normalised_as_asked(self, model: nn.Module, info: DataInfo) -> nn.Module:
        if self._gives_normalisation:
            if normalises(model, _shape(info)):
                raise InputError(f"{self.text} already normalises its input. Leave mean and std out.")
            model = Normalized(model, self.mean, self.std)
        return self._checked(model, info)


def _by_class_names(request: _Request, info: DataInfo) -> nn.Module | None:
    """A model file's outputs in the order of the data's classes, if that is another. Any others follow."""
    file = split_key(request.weights)[0] if request.weights else user_path(request.text)
    header = read_header(file) if info.class_names and file.is_file() else None
    order = header and matched(info.class_names, header.data.class_names, f"the model {file}")
    if not (header and order) or order == list(range(classes := header.data.classes)):
        return None
    order += sorted(set(range(classes)) - set(order))
    return _SomeClasses(request.open(_with_classes(info, classes)), order, classes)


def _with_more_classes(request: _Request, error: Mismatch, info: DataInfo, reading: Reading) -> nn.Module:
    """The model, if its classes include the data's in a known way. Otherwise `error`, with its hint."""
    classes = error.classes or 0
    indices = reading.imagenet_indices if classes == _IMAGENET_CLASSES else None
    may_reject = classes == info.classes + 1 and not reading.is_numbered_by_order
    if not (indices or may_reject):
        raise InputError(f"{error} {reading.hint(classes, info)}".rstrip()) from None
    model = request.open(_with_classes(info, classes))
    if indices:
        log.warning("%s chooses among the %d classes of %s alone.", request.text, len(indices), info.name)
        return _SomeClasses(model, indices, classes)
    message = (
        f"{request.text} has {classes} outputs, but {info.name} has {info.classes} classes. The last output "
        "was taken for a class that no image has, such as 'reject', so choosing it is a mistake. "
        f"{reading.hint(classes, info)}"
    )
    request.warnings.append(Code.EXTRA_OUTPUT(message.rstrip()))
    return model


class _SomeClasses(nn.Module):
    """`model` with its outputs in another order, or with only some, as subsets of ImageNet are judged."""

    indices: Tensor

    def __init__(self, model: nn.Module, indices: list[int], classes: int) -> None:
        super().__init__()
        self.model, self.classes = model, classes
        self.register_buffer("indices", torch.tensor(indices))

    def forward(self, x: Tensor) -> Tensor:
        refuse_rival_scores(tables := score_tables(self.model(x), len(x), self.classes))
        return tables[0][1][:, self.indices]


def _with_classes(info: DataInfo, classes: int) -> DataInfo:
    names = info.class_names if classes == info.classes else None
    return info.model_copy(update={"classes": classes, "class_names": names})


def _shape(info: DataInfo) -> tuple[int, int, int]:
    return info.channels, info.height, info.width


def _is_plain(model: Normalized) -> bool:
    return not model.mean.any() and bool((model.std == 1).all())


def _names_a_checkpoint(text: str) -> bool:
    if components.names_a_plugin("models", text):
        return False
    path = user_path(text)
    suffix = path.suffix.lower()
    return suffix in _CHECKPOINT_SUFFIXES or (path.is_file() and suffix not in (".json", ".txt"))


def _is_users_code(architecture: Architecture) -> bool:
    return isinstance(architecture, Component) and architecture.path is not None


def _from_model_file(file: Path, info: DataInfo) -> nn.Module:
    if header := read_header(file):
        _check_trained_on(header, file, info)
    elif advice := how_to_run_program(file):
        raise InputError(advice)
    return read_model(file)


def _check_trained_on(header: Header, file: Path, info: DataInfo) -> None:
    """Global pooling lets a network run on images of any size, and answer nonsense."""
    trained, given = (
        f"{data.channels}x{data.height}x{data.width} images of {data.classes} classes"
        for data in (header.data, info)
    )
    if trained != given:
        raise Mismatch(
            f"{file} was trained on {header.data.name} ({trained}), but {info.name} has {given}.",
            header.data.classes if _shape(header.data) == _shape(info) else None,
        )


def _with_our_weights(architecture: Architecture, header: Header, file: Path, info: DataInfo) -> nn.Module:
    _check_trained_on(header, file, info)
    if not _is_users_code(architecture):
        # Options such as stem_stride change what a network computes, but not its weights' shapes.
        if architecture != header.architecture:
            raise InputError(f"{file} is for another network, and says which. Name it alone, as the model.")
        return read_model(file)
    return restore(file, header, architecture)


def _pretrained(architecture: Component, info: DataInfo) -> Component:
    # Each library's module has this function, and takes seconds to import.
    library = sys.modules[find("models", architecture.name).load().__module__]
    name = architecture.options["name"]
    if (classes := library.pretrained_classes(name)) not in (None, info.classes):
        raise Mismatch(
            f"The pretrained {name} has {classes} classes, but {info.name} has {info.classes}. "
            "Give your own weights with --weights.",
            classes,
        )
    return architecture.model_copy(update={"options": architecture.options | {"pretrained": True}})
