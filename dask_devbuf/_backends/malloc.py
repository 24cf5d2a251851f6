"""Stops glibc from handing NumPy's temporaries back to the kernel after every use.

Dask's Nanny sets MALLOC_TRIM_THRESHOLD_ to 64 KiB, so each temporary above about
128 KiB is faulted in afresh, which costs more than the arithmetic on it.
"""

import ctypes
import os
import platform

M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
GLIBC_DEFAULT = 128 * 2**10
#: glibc accepts no more.
HEAP_BLOCKS_UP_TO = 32 * 2**20
IDLE_HEAP_KEPT = 128 * 2**20

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_temporaries() -> None:
    _set_thresholds(trim=IDLE_HEAP_KEPT, mapped=HEAP_BLOCKS_UP_TO)


def restore() -> None:
    """Go back to the start-up thresholds; glibc has no call to read them."""
    _set_thresholds(
        trim=int(os.environ.get("MALLOC_TRIM_THRESHOLD_", GLIBC_DEFAULT)),
        mapped=int(os.environ.get("MALLOC_MMAP_THRESHOLD_", GLIBC_DEFAULT)),
    )


def trim() -> None:
    if _glibc:
        _glibc.malloc_trim(0)


def _set_thresholds(*, trim: int, mapped: int) -> None:
    if _glibc:
        _glibc.mallopt(M_TRIM_THRESHOLD, trim)
        _glibc.mallopt(M_MMAP_THRESHOLD, mapped)
