"""Loading a checkpoint, in the forms that people save them, strictly and without running code."""

import pickle
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_nas.core.errors import InputError
from robustbench_nas.models.io.files import is_safetensors, read_tensors
from robustbench_nas.models.normalize import Normalized

_CONTAINERS = ("state_dict", "model", "model_state_dict", "net")
_SHOWN = 3


def load_weights(model: nn.Module, path: Path) -> None:
    fill(model, read_state(path), path)


def read_state(path: Path) -> Mapping[str, Tensor]:
    return read_tensors(path) if is_safetensors(path) else _read_pickled(path)


def holds_normalisation(state: Mapping[str, Tensor], network: nn.Module) -> bool:
    """Whether `state` is that of a `Normalized` around `network`, which may have a `mean` of its own."""
    names = set(map(_unwrapped, state))
    own = set(map(_unwrapped, network.state_dict()))
    return {"mean", "std"} <= names and ("mean" not in own or "model.mean" in names - own)


def fill(model: nn.Module, state: Mapping[str, Tensor], path: Path) -> None:
    """A `Normalized` model takes its normalisation too if `state` has one, and keeps its own otherwise."""
    if not isinstance(model, Normalized):
        _load_strictly(model, state, path)
    elif holds_normalisation(state, model.model):
        outer = {_unwrapped(name): value for name, value in state.items()}
        mean, std = (outer.pop(name).view(-1, 1, 1).to(model.mean) for name in ("mean", "std"))
        _load_strictly(
            model.model, {name.removeprefix("model."): value for name, value in outer.items()}, path
        )
        model.mean, model.std = mean, std
    else:
        _load_strictly(model.model, state, path)


def _read_pickled(path: Path) -> Mapping[str, Tensor]:
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        cure = "Save the weights alone: torch.save(model.state_dict(), FILE)."
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise InputError(
                f"{path} holds Python objects, and loading those could run code. {cure}"
            ) from None
        raise InputError(
            f"{path} is cut short, or is not a PyTorch or safetensors checkpoint. {cure}"
        ) from None
    if (state := _find_state(content)) is None:
        raise InputError(f"{path} has no state dict, at the top or under {', '.join(_CONTAINERS)}.")
    return state


def _find_state(content: Any) -> Mapping[str, Tensor] | None:
    if not isinstance(content, Mapping) or not content:
        return None
    if all(isinstance(name, str) and isinstance(value, Tensor) for name, value in content.items()):
        return content
    return next(filter(None, (_find_state(content.get(key)) for key in _CONTAINERS)), None)


def _load_strictly(model: nn.Module, state: Mapping[str, Tensor], path: Path) -> None:
    own = model.state_dict()
    names = {_unwrapped(name): name for name in own}
    if state.keys() != own.keys():
        state = {names.get(_unwrapped(name), name): value for name, value in state.items()}
    # Old checkpoints lack batch norm's counter, which no output depends on.
    state = {**{name: own[name] for name in own if name.endswith("num_batches_tracked")}, **state}
    problems = [
        _listed("Missing from the file", (name for name in own if name not in state)),
        _listed("Not in the model", sorted(state.keys() - own.keys())),
        _listed(
            "Of another shape",
            (
                f"{name} (file {tuple(state[name].shape)}, model {tuple(value.shape)})"
                for name, value in own.items()
                if name in state and state[name].shape != value.shape
            ),
        ),
    ]
    if any(problems):
        raise InputError(f"The weights in {path} are not this model's. {' '.join(filter(None, problems))}")
    model.load_state_dict(state)


def _unwrapped(name: str) -> str:
    """The name without what DataParallel and torch.compile add, to a whole model or to a part."""
    return ".".join(part for part in name.split(".") if part not in ("module", "_orig_mod"))


def _listed(title: str, items: Iterable[str]) -> str:
    names = list(items)
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return f"{title}: {', '.join(names[:_SHOWN])}{more}." if names else ""
