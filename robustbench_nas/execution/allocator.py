"""Having glibc keep freed memory, in the processes that rbnas owns."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # These are glibc's numbers for two options of `mallopt`.
_LARGEST_BLOCK, _MOST_KEPT = 2**25, 2**30


def keep_freed_memory() -> None:
    """glibc gives a pass's activations back to the system, so that every pass pays for their page faults."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, _LARGEST_BLOCK)
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, _MOST_KEPT)
