"""Finds out which backend this machine can run, without creating a CUDA context."""

from __future__ import annotations

import functools
import importlib
import subprocess
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

from dask_devbuf._backends import driver_probe
from dask_devbuf._backends.cuda_rules import is_importing_main
from dask_devbuf._backends.host import HostBackend
from dask_devbuf._backends.protocol import Backend
from dask_devbuf._backends.simulated import SimulatedBackend

#: GKE mounts the driver here, and does not tell the loader.
MOUNTED_DRIVER = Path("/usr/local/nvidia/lib64")


class Driver(NamedTuple):
    #: The newest CUDA that the driver supports, as 1000 * major + 10 * minor.
    version: int
    #: How many GPUs this process may use.
    gpus: int

    @property
    def extra(self) -> str:
        return "cu13" if self.version >= 13000 else "cu12"


def find_driver() -> Driver | None:
    return _ask_another_process() if is_importing_main() else _ask_here()


@functools.cache
def _ask_here() -> Driver | None:
    answer = driver_probe.ask()
    return Driver(*answer) if answer else None


@functools.cache
def _ask_another_process() -> Driver | None:
    """Probe in a subprocess: CUDA reads CUDA_VISIBLE_DEVICES once, and ours is not yet set."""
    answer = subprocess.check_output([sys.executable, "-I", driver_probe.__file__]).split()
    return Driver(*map(int, answer)) if answer else None


def unreachable_driver() -> str | None:
    """Advice for a process that cannot load a driver which is mounted; None if none is mounted."""
    if (MOUNTED_DRIVER / "libcuda.so.1").exists():
        return f"the NVIDIA driver is in {MOUNTED_DRIVER}: add that folder to LD_LIBRARY_PATH"
    return None


def cuda_problem() -> str | None:
    """Why the CUDA backend cannot run here, or None if it can."""
    driver = find_driver()
    if driver is None:
        return unreachable_driver() or "no NVIDIA driver is installed"
    if not driver.gpus:
        return "no GPU is visible"
    try:
        importlib.import_module("dask_devbuf._backends.cuda")
    except ImportError as error:
        return f"a GPU is visible, but {error}: install the extra dask-devbuf[{driver.extra}]"
    return None


def can_run(backend: str | None) -> bool:
    """Whether this process can make the arrays of *backend*."""
    return backend != "cuda" or cuda_problem() is None


def resolve_backend(name: str) -> str:
    """The backend that *name* means on this machine."""
    if name not in ("auto", "cuda"):
        return name
    problem = cuda_problem()
    if problem is None:
        return "cuda"
    if name == "cuda":
        raise ValueError(f"backend='cuda' cannot run: {problem}")
    if (driver := find_driver()) and driver.gpus:
        warnings.warn(f"Using the host backend: {problem}", RuntimeWarning, stacklevel=2)
    return "host"


def create_backend(name: str, device_id: int) -> Backend:
    if name == "cuda":
        # Importing CuPy takes a second, and most clients do not have it.
        from dask_devbuf._backends.cuda import CudaBackend

        return CudaBackend(device_id)
    return {"host": HostBackend, "simulated": SimulatedBackend}[name](device_id)


def backend_of(array: object) -> str | None:
    """The backend of a CuPy or simulated *array*; None for anything else, NumPy's included."""
    if isinstance(array, SimulatedBackend.array_type):
        return "simulated"
    cupy = sys.modules.get("cupy")
    return "cuda" if isinstance(array, getattr(cupy, "ndarray", ())) else None
