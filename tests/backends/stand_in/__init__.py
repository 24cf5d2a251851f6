"""A stand-in for CUDA itself, beneath the real CuPy, RMM and dask-cuda.

Device memory is host memory, streams run their work late as the simulated backend's do, and g++
compiles the kernels, CuPy's own included. The stand-in shows that our calls into those libraries
are right. It shows nothing about a driver, a card or speed.

It must be in place before CuPy is imported, so it works only in new processes:

    python -m tests.backends.stand_in -m pytest -m gpu tests/device

In counting mode it logs work instead of doing it, so a card's sizes cost nothing: see `calls`.
"""

import importlib.util
import os
import re
import shutil
from pathlib import Path

HERE = Path(__file__).parent
#: Names the folder of compiled kernels, in the processes that use the stand-in.
VARIABLE = "DEVBUF_STAND_IN"
ACTIVE = VARIABLE in os.environ
#: Is "1" in counting mode.
COUNTING_VARIABLE = "DEVBUF_STAND_IN_COUNTING"
#: The size of the device, in bytes.
SIZE_VARIABLE = "DEVBUF_STAND_IN_BYTES"
DEVICE_BYTES = 2**31
#: Matches the error of a call that needs one of NVIDIA's compiled libraries, or Thrust's sorting.
_NEEDS_A_CARD = re.compile(
    r'(?<=Failure finding ")lib(cublas|cufft|curand|cusolver|cusparse|nvJitLink)'
    r"|\bCU(BLAS|FFT|RAND|SOLVER|SPARSE)_[A-Z_]+"
    r"|(radix_sort|transform|merge_sort): failed"
)


def lack_behind(error):
    """The library or function that the stand-in lacks, if that caused *error*, or else None."""
    found = ACTIVE and _NEEDS_A_CARD.search(str(error))
    return found[0] if found else None


def problem():
    """Why the stand-in cannot run here, or None."""
    missing = [name for name in ("cupy", "rmm", "dask_cuda") if not importlib.util.find_spec(name)]
    missing += [] if shutil.which("g++") else ["g++"]
    return f"{', '.join(missing)} not installed" if missing else None


def environment(*, counting=False, device_bytes=DEVICE_BYTES):
    """The environment in which a Python process, and its children, use the stand-in."""
    path = [str(HERE / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {
        VARIABLE: str(HERE.parents[2] / ".stand_in_cache"),
        COUNTING_VARIABLE: str(int(counting)),
        SIZE_VARIABLE: str(device_bytes),
        "PYTHONPATH": os.pathsep.join(path),
        "DASK_DISTRIBUTED__DIAGNOSTICS__NVML": "False",
        "DEVBUF_REQUIRE": f"gpu,{os.environ.get('DEVBUF_REQUIRE', '')}",
    }
