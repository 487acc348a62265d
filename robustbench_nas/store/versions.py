"""Opening a stored file of any format: today's, an earlier one, or a later one, which is refused."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.manifest import Manifest
from robustbench_nas.core.records import Record
from robustbench_nas.store.migrations import from_format_1

CHECKPOINT_FORMAT = 2
_FROM_FORMAT_1: dict[type[BaseModel], Any] = {Manifest: from_format_1.manifest, Record: from_format_1.record}
Stored = TypeVar("Stored", bound=BaseModel)


def read_stored(file: Path, model: type[Stored]) -> Stored:
    """A damaged file raises ValidationError."""
    try:
        return model.model_validate_json(file.read_bytes())
    except ValidationError:
        refuse_newer(file, model)
        match _content(file):
            case {"format": 1} as stored if model in _FROM_FORMAT_1:
                return _FROM_FORMAT_1[model](stored)
        raise


def checkpoint_state(saved: dict[str, Any], file: Path) -> dict[str, Any]:
    """The state in the loaded checkpoint `file`, as today's code saves it."""
    if saved["format"] > CHECKPOINT_FORMAT:
        raise InputError(f"{file} was written by a newer rbnas. Upgrade to resume it.")
    if saved["format"] == 1:
        return from_format_1.checkpoint_state(saved["state"], file.with_name("spec.json"))
    return saved["state"]


def refuse_newer(file: Path, model: type[BaseModel]) -> None:
    """A later version's file must not pass for a damaged one, which would be overwritten."""
    known = model.model_fields["format"].default
    match _content(file):
        case {"format": int(found)} if found > known:
            raise InputError(
                f"{file} has format {found}, and this version of rbnas reads format {known}. "
                "Upgrade rbnas, or use another folder."
            )


def _content(file: Path) -> Any:
    with suppress(FileNotFoundError, ValueError):
        return json.loads(file.read_bytes())
