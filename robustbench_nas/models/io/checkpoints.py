"""Opening a checkpoint, and listing every state dict in it."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.paths import user_path
from robustbench_nas.data.reading.pickles import DamagedError, archive_entries, is_torchscript, read_saved
from robustbench_nas.models.io.files import is_safetensors, read_tensors

SAVE_THE_WEIGHTS = "Save the weights alone: torch.save(model.state_dict(), FILE)."
_DEEPEST = 8

Place = tuple[str, ...]
"""The keys that lead to something in a checkpoint."""


def split_key(weights: Path) -> tuple[Path, str | None]:
    """`FILE:key` picks one of several sets of weights in a file."""
    path = user_path(weights)
    file, colon, key = str(path).rpartition(":")
    return (Path(file), key) if colon and not path.exists() and Path(file).is_file() else (path, None)


def read_checkpoint(path: Path) -> Any:
    if is_safetensors(path):
        return read_tensors(path)
    try:
        if not _is_exported(path):
            return read_saved(path)
    except DamagedError:
        raise
    except InputError:
        raise InputError(
            f"{path} is cut short, or is not a PyTorch or safetensors checkpoint. {SAVE_THE_WEIGHTS}"
        ) from None
    raise InputError(how_to_run_program(path))


def how_to_run_program(path: Path) -> str:
    """Nothing, unless the file has a network's code as well as its weights."""
    if is_torchscript(path):
        kind, load = "TorchScript", f"torch.jit.load({str(path)!r}, 'cpu')"
    elif _is_exported(path):
        kind, load = "a program of torch.export", f"torch.export.load({str(path)!r}).module()"
    else:
        return ""
    return (
        f"{path} is {kind}. It holds code, and rbnas runs none from a checkpoint. If you trust it, write "
        f"`import torch` and `def load(): return {load}` in program.py, and name program.py:load as the "
        "model, without --weights."
    )


def _is_exported(path: Path) -> bool:
    return not archive_entries(path).isdisjoint({"archive_format", "serialized_exported_program.json"})


def containers(content: Any) -> Iterator[tuple[Place, Mapping[str, Any] | list[Any]]]:
    """Every dict and list in a checkpoint, once, the outer ones first."""
    level: list[tuple[Place, Any]] = [((), content)]
    seen = set()
    for _ in range(_DEEPEST):
        inner: list[tuple[Place, Any]] = []
        for place, value in level:
            if isinstance(value, Mapping | list | tuple) and id(value) not in seen:
                seen.add(id(value))
                pairs = value.items() if isinstance(value, Mapping) else enumerate(value)
                items = {str(key): item for key, item in pairs}
                yield place, items if isinstance(value, Mapping) else list(value)
                inner += [((*place, key), item) for key, item in items.items()]
        level = inner
