"""Stops glibc from handing NumPy's temporaries back to the kernel after every use.

Dask's Nanny sets MALLOC_TRIM_THRESHOLD_ to 64 KiB, so each temporary above about
128 KiB is faulted in afresh, which costs more than the arithmetic on it.
"""

import ctypes
import os
import platform
import re
from pathlib import Path

M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
GLIBC_DEFAULT = 128 * 2**10
#: The highest mmap threshold that glibc accepts.
HEAP_BLOCKS_UP_TO = 32 * 2**20
IDLE_HEAP_KEPT = 128 * 2**20
SMALL_BLOCKS_UP_TO = 2**20
#: Each is the variable ``MALLOC_<NAME>_`` and the tunable ``glibc.malloc.<name>``. Setting any
#: stops glibc from raising its thresholds to suit the blocks that the program frees.
FIXING_SETTINGS = ("trim_threshold", "mmap_threshold", "top_pad", "mmap_max")

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_temporaries() -> None:
    _set_thresholds(trim=IDLE_HEAP_KEPT, mapped=HEAP_BLOCKS_UP_TO)


def keep_small_temporaries() -> None:
    """Keep less idle heap, for a process that it could otherwise push past its memory limit."""
    _set_thresholds(trim=4 * SMALL_BLOCKS_UP_TO, mapped=SMALL_BLOCKS_UP_TO)


def restore() -> None:
    """Restore the thresholds that the environment set at start-up; glibc has no call to read them.

    If it set none, use the highest that glibc would choose, since it cannot resume adjusting them.
    """
    if settings := _startup_settings():
        _set_thresholds(
            trim=settings.get("trim_threshold", GLIBC_DEFAULT),
            mapped=settings.get("mmap_threshold", GLIBC_DEFAULT),
        )
    else:
        _set_thresholds(trim=2 * HEAP_BLOCKS_UP_TO, mapped=HEAP_BLOCKS_UP_TO)


def trim() -> None:
    if _glibc:
        _glibc.malloc_trim(0)


def _startup_settings() -> dict[str, int]:
    # Not os.environ: a Nanny puts its worker's threshold there after glibc has read ours.
    try:
        environment = os.fsdecode(Path("/proc/self/environ").read_bytes())
    except OSError:
        environment = "\0".join(map("=".join, os.environ.items()))
    settings = {}
    for name in FIXING_SETTINGS:
        for prefix in (rf"(?:^|\0)MALLOC_{name.upper()}_", rf"[=:]glibc\.malloc\.{name}"):
            if found := re.search(rf"{prefix}=(0x[0-9a-fA-F]+|[1-9][0-9]*|0)", environment):
                settings[name] = int(found[1], 0)
    return settings


def _set_thresholds(*, trim: int, mapped: int) -> None:
    if _glibc:
        _glibc.mallopt(M_TRIM_THRESHOLD, trim)
        _glibc.mallopt(M_MMAP_THRESHOLD, mapped)
