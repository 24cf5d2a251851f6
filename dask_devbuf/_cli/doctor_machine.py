"""The doctor's checks of one machine."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import re
import resource
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from dask.utils import format_bytes

from dask_devbuf._backends import discovery
from dask_devbuf._cli.doctor_gpus import check_gpus, inventory
from dask_devbuf._cli.finding import Finding, error, ok, warning
from dask_devbuf._options import Options

CORE = ("dask-devbuf", "dask", "distributed", "numpy")
#: The suffixes of each library's packages: one for each CUDA version on PyPI, and none on conda.
BUILDS = {
    "cupy": ("", "-cuda12x", "-cuda13x"),
    **dict.fromkeys(("rmm", "ucxx", "distributed-ucxx"), ("", "-cu12", "-cu13")),
}
GPU_LIBRARIES = (*(name + end for name, ends in BUILDS.items() for end in ends), "dask-cuda")
MONITORING = ("bokeh", "prometheus-client")

OLDEST_CUDA = 12000
SHM = Path("/dev/shm")
#: A container's default is 64 MiB, which the segments of a few UCX workers fill.
SMALLEST_SHM = 256 * 2**20
RDMA_DEVICES = Path("/sys/class/infiniband")

#: Runs in a subprocess, because UCX reads its settings once in a process, and can crash or hang.
#: With a progress thread, a process that has started UCX can hang in a normal exit.
UCX_PROBE = (
    "import os, ucxx; print('transports:', *ucxx.get_active_transports(), flush=True); os._exit(0)"
)
UCX_SECONDS = 20


def libraries() -> dict[str, str]:
    """Return the versions of Python and of the plugin's libraries, without importing those."""
    found = {"python": platform.python_version()}
    for name in (*CORE, *GPU_LIBRARIES, *MONITORING):
        for distribution in importlib.metadata.distributions(name=name):
            found.setdefault(name, distribution.version)
    return found


def check_machine() -> Iterator[Finding]:
    versions, driver = libraries(), discovery.find_driver()
    has_ucx = any(name.startswith("distributed-ucxx") for name in versions)
    yield from _check_driver(driver)
    yield from _check_libraries(versions, driver)
    yield _check_backend(driver)
    if has_ucx:
        yield _check_ucx(has_gpu=bool(driver and driver.gpus))
    else:
        yield ok("ucx", "not installed; the extras cu12 and cu13 bring it", transports=[])
    yield check_shm(needed=has_ucx)
    yield check_memlock(needed=has_ucx)


def _check_driver(driver: discovery.Driver | None) -> Iterator[Finding]:
    try:
        found = inventory()
    except OSError as problem:
        found = None
        yield warning(
            "driver",
            f"NVML fails: {problem}",
            "run nvidia-smi; after an upgrade of the driver, reboot or reload its kernel module",
        )
    if driver is None and (fix := discovery.unreachable_driver()):
        yield warning("driver", "libcuda.so.1 is there, but cannot be loaded", fix)
        return
    if driver is None and found is None:
        yield ok("driver", "no NVIDIA driver", version=None, cuda=None)
        return
    release = found.driver if found else None
    if driver is None:
        yield warning(
            "driver",
            f"NVIDIA {release} is installed, but libcuda.so.1 cannot be loaded",
            "in a container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility; "
            "elsewhere, reinstall the driver",
        )
    else:
        cuda = f"{driver.version // 1000}.{driver.version % 1000 // 10}"
        detail = f"NVIDIA {release or 'driver'}, for CUDA up to {cuda}"
        if driver.version < OLDEST_CUDA:
            fix = "install a driver for CUDA 12 or later"
            yield warning("driver", detail, fix, version=release, cuda=cuda)
        else:
            yield ok("driver", detail, version=release, cuda=cuda)
    if found:
        yield from check_gpus(found.gpus)
    elif driver:
        yield ok("gpu", f"{driver.gpus} visible; naming them takes NVML and nvidia-ml-py")


def _check_libraries(
    versions: dict[str, str], driver: discovery.Driver | None
) -> Iterator[Finding]:
    for names in (("python", *CORE), GPU_LIBRARIES, MONITORING):
        if present := {name: versions[name] for name in names if name in versions}:
            yield ok("libraries", ", ".join(map(" ".join, present.items())), versions=present)
    if absent := [name for name in MONITORING if name not in versions]:
        detail = f"no {' or '.join(absent)}: dask-devbuf[monitoring] adds the page and the metrics"
        yield ok("libraries", detail)
    if versions.get("dask") != versions.get("distributed"):
        fix = "install the same version of both"
        yield warning("libraries", "dask and distributed have different versions", fix)

    builds = {name: int(m[1]) for name in versions if (m := re.search(r"-cu(?:da)?(\d+)", name))}
    extra = f"dask-devbuf[{driver.extra}]" if driver else "one of the extras cu12 and cu13"
    fix = f"uninstall them, then install {extra}"
    if len(set(builds.values())) > 1:
        yield warning("libraries", f"builds for two CUDAs are mixed: {', '.join(builds)}", fix)
    elif driver and driver.gpus and max(builds.values(), default=0) > driver.version // 1000:
        # These builds still import, so "auto" picks CUDA and then every call fails.
        yield error("libraries", f"the driver is too old for {', '.join(builds)}", fix)


def _check_backend(driver: discovery.Driver | None) -> Finding:
    try:
        wanted = Options.load().backend
    except ValueError as problem:
        fix = "correct it under devbuf. in Dask's config, or in its DASK_DEVBUF__ variable"
        return error("config", str(problem), fix)
    if wanted not in ("auto", "cuda"):
        return ok("backend", f"{wanted}, as devbuf.backend asks", backend=wanted)
    obstacle = discovery.cuda_problem()
    if obstacle is None:
        return ok("backend", "cuda", backend="cuda")
    install = f"install dask-devbuf[{driver.extra}]" if driver and driver.gpus else None
    if wanted == "cuda":
        fix = install or "make a GPU visible, or set devbuf.backend to auto"
        return error("backend", f"devbuf.backend is cuda, but {obstacle}", fix, backend=None)
    if install:
        return warning("backend", f"host: {obstacle}", install, backend="host")
    return ok("backend", f"host: {obstacle}", backend="host")


def _check_ucx(*, has_gpu: bool) -> Finding:
    fix = "check UCX_TLS and UCX_NET_DEVICES, or use protocol='tcp'"
    try:
        probe = subprocess.run(
            [sys.executable, "-P", "-c", UCX_PROBE],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=UCX_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return warning("ucx", f"UCX did not start in {UCX_SECONDS} s", fix, transports=[])
    listed = re.search(r"^transports:(.*)", probe.stdout, re.MULTILINE)
    if not listed:
        last = probe.stderr.strip().splitlines() or [f"exit status {probe.returncode}"]
        return warning("ucx", f"UCX does not start: {last[-1]}", fix, transports=[])
    transports = sorted(listed[1].split())
    detail = f"transports: {', '.join(transports)}"
    if has_gpu and "cuda_copy" not in transports:
        return warning(
            "ucx",
            f"{detail}; without cuda_copy, every transfer is staged",
            "add cuda_copy and cuda_ipc to UCX_TLS, or unset it",
            transports=transports,
        )
    return ok("ucx", detail, transports=transports)


def check_shm(*, needed: bool) -> Finding:
    """Check the free shared memory. It is *needed* only if UCX may run here."""
    free = shutil.disk_usage(SHM).free if os.access(SHM, os.W_OK) else None
    detail = "missing or read-only" if free is None else f"{format_bytes(free)} free"
    if needed and (free or 0) < SMALLEST_SHM:
        return warning(
            "/dev/shm",
            f"{detail}, and UCX allocates buffers there",
            "docker run --shm-size=1g; in a Pod, mount an emptyDir with medium: Memory there",
            free=free,
        )
    return ok("/dev/shm", detail, free=free)


def check_memlock(*, needed: bool) -> Finding:
    """Check the limit on locked memory, which applies to RDMA but not to CUDA's pinned memory."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY:
        return ok("memlock", "unlimited", limit=None)
    if needed and any(RDMA_DEVICES.glob("*")):
        return warning(
            "memlock",
            f"{format_bytes(limit)}, and RDMA must lock every buffer that it sends",
            "ulimit -l unlimited; docker run --ulimit memlock=-1; or LimitMEMLOCK=infinity "
            "in the container runtime's systemd unit",
            limit=limit,
        )
    return ok("memlock", f"{format_bytes(limit)}, which only RDMA would mind", limit=limit)
