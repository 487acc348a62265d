"""Checksummed files: read from the data folder, or downloaded whole or not at all."""

import hashlib
import os
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from robustbench_nas.core.errors import InputError

_TIMEOUT_SECONDS = 5


def read_checked(path: Path, md5: str) -> bytes:
    content = path.read_bytes()
    if _md5(content) != md5:
        raise InputError(
            f"{path} fails its checksum: it is cut short, or is not the data. "
            "Delete it, then run again to download it, or put a good copy there."
        )
    return content


def read_or_download(archive: Path, url: str, md5: str) -> bytes:
    """An archive that is to be unpacked beside itself. It may have been put there by hand."""
    if not archive.exists():
        return download([url], md5, archive)
    if not _writable(archive.parent):
        raise InputError(f"{archive.parent} is not a writable folder. Unpack {archive.name} there by hand.")
    return read_checked(archive, md5)


def download(urls: Sequence[str], md5: str, destination: Path) -> bytes:
    """The content of the first URL that gives the right bytes. Nothing is written."""
    cure = (
        f"Name a folder that has the data with --data-dir or RBNAS_DATA_DIR, or fetch {urls[0]} by hand "
        f"and save it as {destination}. The dataset 'digits' needs no download."
    )
    folder = next(parent for parent in destination.parents if parent.exists())
    if not _writable(folder):
        raise InputError(f"{destination.name} is missing, and {folder} is not a writable folder. {cure}")
    for url in urls:
        try:
            with urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
                content = response.read()
        except (OSError, HTTPException) as error:
            reason = str(error)
            continue
        if _md5(content) == md5:
            return content
        reason = "what arrived fails its checksum"
    raise InputError(f"{destination.name} is missing and could not be downloaded ({reason}). {cure}")


def _writable(folder: Path) -> bool:
    # The mode bits say what the owner wants, even where the user is root.
    return folder.is_dir() and os.access(folder, os.W_OK) and bool(folder.stat().st_mode & 0o222)


def _md5(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()
