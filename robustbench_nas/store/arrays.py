"""Named arrays beside a stage's record, such as a result for each image."""

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from robustbench_nas.core.errors import InputError
from robustbench_nas.store.atomic import write_atomically


def write_arrays(file: Path, arrays: Mapping[str, Any]) -> None:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:  # np.savez cannot store an array that is named "file".
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, values, allow_pickle=False)
    write_atomically(file, buffer.getvalue())


def read_arrays(file: Path) -> dict[str, np.ndarray]:
    """Reads a file's arrays. There are none if the file is missing, as in a stage of format 1."""
    try:
        with np.load(io.BytesIO(file.read_bytes())) as archive:
            return dict(archive)
    except FileNotFoundError:
        return {}
    except (zipfile.BadZipFile, ValueError, EOFError):
        raise InputError(f"{file} is damaged. Delete it, and run the command that made it again.") from None
