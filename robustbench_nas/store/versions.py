"""Telling a file of a later version from a damaged one."""

import json
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from robustbench_nas.core.errors import InputError


def refuse_newer(file: Path, model: type[BaseModel]) -> None:
    """A later version's file must not pass for a damaged one, which would be overwritten."""
    stored = None
    with suppress(FileNotFoundError, ValueError):
        stored = json.loads(file.read_bytes())
    known = model.model_fields["format"].default
    match stored:
        case {"format": int(found)} if found > known:
            raise InputError(
                f"{file} has format {found}, and this version of rbnas reads format {known}. "
                "Upgrade rbnas, or use another folder."
            )
