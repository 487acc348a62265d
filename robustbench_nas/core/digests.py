"""Hashing stored files, without reading a large one again until it changes."""

import hashlib
import time
from contextlib import suppress
from pathlib import Path

from robustbench_nas.core.values import digest

# Below this size, hashing a file costs about as much as looking its digest up.
SMALLEST_REMEMBERED = 256 * 1024
# File times advance in ticks, so a file that changed just now could change again unnoticed.
SETTLED_NANOSECONDS = 20_000_000
_DIGITS = 16


def file_digest(file: Path, *, afresh: bool = False) -> str:
    """Sixteen hex digits that identify the file's bytes. `afresh` also finds damage that changed no time.

    Digests are remembered in the user's cache, because a run folder may be read-only or someone else's.
    """
    stat = file.stat()
    if stat.st_size < SMALLEST_REMEMBERED:
        return _hash(file)
    state = f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} "
    note = Path.home() / ".cache" / "rbnas" / "digests" / digest(str(file.absolute()))
    if not afresh:
        with suppress(OSError, ValueError):
            noted = note.read_text(encoding="ascii")
            if noted[:-_DIGITS] == state:
                return noted[-_DIGITS:]
    settled = abs(time.time_ns() - stat.st_ctime_ns) > SETTLED_NANOSECONDS
    found = _hash(file)
    if settled:
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(state + found, encoding="ascii")
    return found


def _hash(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()[:_DIGITS]
