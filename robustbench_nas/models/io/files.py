"""The model file: one safetensors file with the architecture, the normalisation and the weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from robustbench_nas.core.component import Component, StoredComponent
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.genotype import GenotypeNetwork
from robustbench_nas.core.values import Frozen
from robustbench_nas.store.atomic import write_atomically

# safetensors writes several metadata keys in a random order, so there is only one.
_KEY = "rbnas"
_ATTACKER = "rbnas.attacker."


class Header(Frozen):
    format: Literal[1] = 1
    architecture: GenotypeNetwork | StoredComponent
    data: DataInfo
    defense: StoredComponent | None = None
    """It is set only if it wraps the network, or if the file holds the attacker that it trained."""
    new_head: bool = Field(False, exclude_if=lambda is_new: not is_new, repr=False)
    """Whether the architecture's last layer was replaced by one for the data's classes."""


def save_model(
    path: Path,
    model: nn.Module,
    architecture: GenotypeNetwork | Component,
    info: DataInfo,
    defense: Component | None = None,
    attacker: Mapping[str, Tensor] | None = None,
    new_head: bool = False,
) -> None:
    """`model` is as `build_model` made it and `defense` wrapped it. Equal models give equal bytes."""
    header = Header(architecture=architecture, data=info, defense=defense, new_head=new_head)
    state = model.state_dict() | {_ATTACKER + name: value for name, value in (attacker or {}).items()}
    # Each tensor is copied, because safetensors refuses tied weights.
    tensors = {name: value.cpu().contiguous().clone() for name, value in state.items()}
    write_atomically(path, save(tensors, {_KEY: header.model_dump_json()}))


def is_safetensors(path: Path) -> bool:
    """Such a file starts with the length of its header, then the header's JSON."""
    try:
        with path.open("rb") as file:
            return file.read(9)[4:] == b"\0\0\0\0{"
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The model's tensors, without those of an attacker that was saved with it."""
    with _opened(path) as file:
        return {name: file.get_tensor(name) for name in file.offset_keys() if not name.startswith(_ATTACKER)}


def read_attacker(path: Path) -> dict[str, Tensor]:
    with _opened(path) as file:
        names = [name for name in file.offset_keys() if name.startswith(_ATTACKER)]
        return {name.removeprefix(_ATTACKER): file.get_tensor(name) for name in names}


def read_header(path: Path) -> Header | None:
    """None if rbnas did not write the file."""
    if not is_safetensors(path):
        return None
    with _opened(path) as file:
        written = (file.metadata() or {}).get(_KEY)
    try:
        return Header.model_validate_json(written) if written else None
    except ValidationError:
        raise InputError(f"{path} is in a format that this version cannot read. Upgrade rbnas.") from None


def _opened(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise InputError(f"{path} is cut short or damaged ({error}). Copy or train it again.") from None
