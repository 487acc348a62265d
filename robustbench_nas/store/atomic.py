"""Writing a file so that readers see all of it or none of it."""

import os
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from robustbench_nas.core.errors import explaining_full_disk

ABANDONED_AFTER_SECONDS = 3600


@explaining_full_disk()
def write_atomically(path: Path, content: bytes | str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        # A failed write names no file, and a failed open names one that the user never asked for.
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def remove_leftovers(folder: Path, *, is_locked: Callable[[Path], bool] = lambda _: False) -> None:
    """Delete what killed writes left in `folder`.

    Nobody else can be writing a file that `is_locked`. Another command may be writing any other, so those
    leftovers go only when old.
    """
    for partial in folder.glob(".*.partial"):
        target = folder / partial.name[1:].rsplit(".", 2)[0]
        with suppress(FileNotFoundError):
            if is_locked(target) or time.time() - partial.stat().st_mtime > ABANDONED_AFTER_SECONDS:
                partial.unlink()
