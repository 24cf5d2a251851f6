"""The parts of the CUDA backend that need no GPU library, so that any process can import them."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

SUCCESS = 0
OUT_OF_MEMORY = 2
NOT_READY = 600
#: Any call can give one of these while another thread captures a graph.
CAPTURE_ERRORS = range(900, 909)


#: Each variable turns on a library's per-thread default streams, unless it has one of these values.
#: libcudf takes even "0" for yes.
PER_THREAD_STREAMS = {
    "CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": (None, "", "0"),
    "CUDF_PER_THREAD_STREAM": (None,),
}

#: The first visible GPU, if this process started CUDA while it imported the main script.
_taken_early: str | None = None


def is_importing_main() -> bool:
    """Whether this is a new worker's process, which has yet to be given its environment."""
    return bool(getattr(multiprocessing.current_process(), "_inheriting", False))


def check_settings(device_id: int, gpus: int) -> None:
    """Raise ValueError if the backend cannot work on *device_id* in this process."""
    global _taken_early
    for name, harmless in PER_THREAD_STREAMS.items():
        if os.environ.get(name) not in harmless:
            raise ValueError(
                "backend='cuda' relies on the ordering of CUDA's legacy default stream: "
                f"unset {name}"
            )
    if not 0 <= device_id < gpus:
        raise ValueError(f"device_id={device_id}, but this process sees {gpus} GPUs")
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    if is_importing_main():
        _taken_early = first
    elif _taken_early not in (None, first):
        raise ValueError(
            f"this worker was given GPU {first}, but importing your script had already started "
            f"CUDA on GPU {_taken_early}. Put the code that uses the device under "
            '`if __name__ == "__main__":`'
        )


def is_fault(status: int) -> bool:
    """Whether *status*, from a query of an idle stream, shows that the CUDA context is lost."""
    return status not in (SUCCESS, NOT_READY) and status not in CAPTURE_ERRORS


def has_kernels(dtype: np.dtype[Any]) -> bool:
    """Whether CuPy can compute with *dtype*. It can store any other dtype, as bytes."""
    return dtype.char in "?bBhHiIlLqQefdFD"


def assign(target: Any, source: Any) -> None:
    """``target[...] = source`` for arrays of any backend, even in a dtype that has no kernels."""
    dtype = target.dtype
    if not has_kernels(dtype) and dtype == source.dtype and not dtype.hasobject:
        raw = np.dtype((np.void, dtype.itemsize))
        target, source = target.view(raw), source.view(raw)
    target[...] = source


def as_scalars(args: Sequence[Any]) -> tuple[Any, ...]:
    """*args* with NumPy's 0-d arrays as scalars. xarray passes such arrays to ``where``."""
    return tuple(a[()] if type(a) is np.ndarray and not a.ndim else a for a in args)


def gpu_identity(bus: str, device_id: int) -> str:
    """A GPU's identity: its PCI *bus*, plus the name of a MIG slice, since slices share a bus."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    name = visible[device_id].strip() if device_id < len(visible) else ""
    return f"{bus} {name}" if name.startswith("MIG-") else bus
