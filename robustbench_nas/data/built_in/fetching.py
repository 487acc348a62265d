"""Checksummed files: read from the data folder, or downloaded whole or not at all."""

import hashlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path

from robustbench_nas.core.errors import InputError, explaining_full_disk, is_disk_full


def read_checked(path: Path, md5: str) -> bytes:
    content = path.read_bytes()
    if hashlib.md5(content, usedforsecurity=False).hexdigest() != md5:
        raise InputError(
            f"{path} fails its checksum: it is cut short, or is not the data. "
            "Delete it, then run again to download it, or put a good copy there."
        )
    return content


def read_or_download(archive: Path, url: str, md5: str) -> bytes:
    """Returns an archive that is to be unpacked beside itself. It may have been put there by hand."""
    if not archive.exists():
        with _downloaded([url], md5, archive) as file:
            return file.read_bytes()
    if not _writable(archive.parent):
        raise InputError(f"{archive.parent} is not a writable folder. Unpack {archive.name} there by hand.")
    return read_checked(archive, md5)


def download(urls: Sequence[str], md5: str, destination: Path) -> None:
    """Saves the file from the first URL that gives the right bytes."""
    with _downloaded(urls, md5, destination) as file:
        destination.parent.mkdir(parents=True, exist_ok=True)
        file.replace(destination)


@contextmanager
def _downloaded(urls: Sequence[str], md5: str, destination: Path) -> Iterator[Path]:
    from torchvision.datasets.utils import download_url  # It takes seconds to import.

    hint = (
        f"Name a folder that has the data with --data-dir or RBNAS_DATA_DIR, or fetch {urls[0]} by hand "
        f"and save it as {destination}. The dataset 'digits' needs no download."
    )
    folder = next(parent for parent in destination.parents if parent.exists())
    if not _writable(folder):
        raise InputError(f"{destination.name} is missing, and {folder} is not a writable folder. {hint}")
    with explaining_full_disk(destination), tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
        for url in urls:
            try:
                download_url(url, scratch, destination.name, md5)
                break
            except (OSError, HTTPException, RuntimeError) as error:
                if is_disk_full(error):
                    raise
                reason = "what arrived fails its checksum" if type(error) is RuntimeError else str(error)
        else:
            raise InputError(f"{destination.name} is missing and could not be downloaded ({reason}). {hint}")
        yield Path(scratch, destination.name)


def _writable(folder: Path) -> bool:
    # The mode bits say what the owner wants, even where the user is root.
    return folder.is_dir() and os.access(folder, os.W_OK) and bool(folder.stat().st_mode & 0o222)
