"""Locks that the operating system frees when their process dies."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock

# These are the answers of Lustre, of NFS without its daemon, of FUSE and SMB, and of Cray's DVS.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524)


@contextmanager
def locked(file: Path, *, patience: float = -1, is_reentrant: bool = False) -> Iterator[None]:
    """Locks `file`, unless the disk has no locks. At worst, two commands then compute one stage."""
    # A soft lock is a file that a kill leaves behind, and others would then wait for ever.
    lock = FileLock(file.absolute(), fallback_to_soft=False, is_singleton=is_reentrant)
    with ExitStack() as held:
        try:
            held.enter_context(lock.acquire(patience, 0.005))
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
        yield
