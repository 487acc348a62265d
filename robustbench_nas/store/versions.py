"""Opening a stored file of any format: today's, an earlier one, or a later one, which is refused."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.manifest import Manifest
from robustbench_nas.core.records import Record
from robustbench_nas.store.migrations import from_format_1, from_format_2, from_format_3, from_version_1

CHECKPOINT_FORMAT = 3
_STEPS: dict[type[BaseModel], list[Callable[[dict[str, Any], Path], None]]] = {
    Manifest: [lambda *_: None, from_format_2.manifest],
    Record: [from_format_1.record, from_format_2.record, from_format_3.record],
}
"""From format 1 up. Each changes a file's JSON, in memory, to that of the next format."""
Stored = TypeVar("Stored", bound=BaseModel)


def read_stored(file: Path, model: type[Stored]) -> Stored:
    """A damaged file raises ValidationError."""
    content = file.read_bytes()
    with suppress(ValidationError):
        return model.model_validate_json(content)
    refuse_newer(file, model)
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        stored = json.loads(content)
        for step in _STEPS[model][stored["format"] - 1 :]:
            step(stored, file)
            stored["format"] += 1
        content = json.dumps(stored).encode()
    return model.model_validate_json(content)


def checkpoint_state(saved: dict[str, Any], file: Path) -> dict[str, Any]:
    """The state in the loaded checkpoint `file`, as today's code saves it."""
    if saved["format"] > CHECKPOINT_FORMAT:
        raise InputError(f"{file} was written by a newer rbnas. Upgrade to resume it.")
    state = saved["state"]
    if saved["format"] == 1:
        state = from_format_1.checkpoint_state(state, file.with_name("spec.json"))
    return state if saved["format"] == CHECKPOINT_FORMAT else from_version_1.checkpoint_state(state)


todays_spec, todays_grid = from_version_1.spec, from_version_1.grid


def refuse_newer(file: Path, model: type[BaseModel]) -> None:
    """A later version's file must not pass for a damaged one, which would be overwritten."""
    known, stored = model.model_fields["format"].default, None
    with suppress(FileNotFoundError, ValueError):
        stored = json.loads(file.read_bytes())
    match stored:
        case {"format": int(found)} if found > known:
            raise InputError(
                f"{file} has format {found}, and this version of rbnas reads format {known}. "
                "Upgrade rbnas, or use another folder."
            )
