"""The GPUs that NVML lists, and which of them ``CUDA_VISIBLE_DEVICES`` names."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from dask.utils import format_bytes

from dask_devbuf._cli.finding import Finding, ok, warning

VISIBLE = "CUDA_VISIBLE_DEVICES"
#: The usual ways to hide every GPU on purpose.
HIDE_ALL = ("", "-1", "none", "nodevfiles")


class NvmlGpu(NamedTuple):
    """A card, or one MIG slice of a card, as NVML describes it."""

    #: The card's index.
    card: int
    uuid: str
    name: str
    #: Bytes of memory, or None where the GPU shares the host's.
    total: int | None
    free: int | None
    #: The older name of a MIG slice, ``MIG-<card's UUID>/<GPU instance>/<compute instance>``.
    alias: str | None = None


class Inventory(NamedTuple):
    driver: str
    gpus: list[NvmlGpu]


def inventory() -> Inventory | None:
    """List the GPUs. Return None without NVML or pynvml, and raise OSError if NVML fails."""
    try:
        nvml = importlib.import_module("pynvml")
    except ImportError:
        return None
    try:
        nvml.nvmlInit()
        try:
            cards = range(nvml.nvmlDeviceGetCount())
            gpus = [gpu for card in cards for gpu in _gpus_of(nvml, card)]
            return Inventory(nvml.nvmlSystemGetDriverVersion(), gpus)
        finally:
            nvml.nvmlShutdown()
    except nvml.NVMLError_LibraryNotFound:
        return None
    except nvml.NVMLError as error:
        raise OSError(str(error)) from error


def _gpus_of(nvml: Any, card: int) -> Iterator[NvmlGpu]:
    def describe(handle: Any) -> NvmlGpu:
        total = free = None
        with suppress(nvml.NVMLError_NotSupported, nvml.NVMLError_NoPermission):
            memory = nvml.nvmlDeviceGetMemoryInfo(handle)
            total, free = memory.total, memory.free
        return NvmlGpu(
            card, nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle), total, free
        )

    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(card)
    except nvml.NVMLError_NoPermission:
        return  # A cgroup keeps this card for another job.
    whole, sliced = describe(handle), False
    with suppress(nvml.NVMLError_NotSupported):
        sliced = nvml.nvmlDeviceGetMigMode(handle)[0] == nvml.NVML_DEVICE_MIG_ENABLE
    if not sliced:
        yield whole
        return
    for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with suppress(nvml.NVMLError_NotFound):
            part = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
            ids = nvml.nvmlDeviceGetGpuInstanceId(part), nvml.nvmlDeviceGetComputeInstanceId(part)
            yield describe(part)._replace(alias=f"MIG-{whole.uuid}/{ids[0]}/{ids[1]}")


def select(gpus: Sequence[NvmlGpu], visible: str | None) -> tuple[list[NvmlGpu], str | None]:
    """Return the GPUs that *visible* names before its first bad entry, and that entry's fault."""
    if visible is None:
        return list(gpus), None
    chosen: list[NvmlGpu] = []
    if visible.strip().lower() in HIDE_ALL:
        return chosen, None
    for entry in map(str.strip, visible.rstrip(",").split(",")):
        found = _named(gpus, entry)
        if len(found) != 1:
            return chosen, f"{entry!r} names {len(found) or 'no'} GPU{'s' if found else ''}"
        if found[0] in chosen:
            return chosen, f"{entry!r} names a GPU for the second time"
        chosen += found
    return chosen, None


def _named(gpus: Sequence[NvmlGpu], entry: str) -> list[NvmlGpu]:
    # The index or the UUID of a card in MIG mode stands for its first slice.
    if entry.isdecimal():
        return [gpu for gpu in gpus if gpu.card == int(entry)][:1]
    if entry.startswith("MIG-"):
        return [gpu for gpu in gpus if gpu.uuid.startswith(entry) or gpu.alias == entry]
    if entry.startswith("GPU-"):
        cards = reversed(gpus)
        matches = (g for g in cards if (g.alias or g.uuid).removeprefix("MIG-").startswith(entry))
        return list({gpu.card: gpu for gpu in matches}.values())
    return []


def check_gpus(gpus: Sequence[NvmlGpu]) -> Iterator[Finding]:
    visible = os.environ.get(VISIBLE)
    chosen, problem = select(gpus, visible)
    for gpu in chosen:
        detail = f"{gpu.card}: {gpu.name}, {gpu.uuid}"
        if gpu.total is None or gpu.free is None:
            yield ok("gpu", detail, **gpu._asdict())
            continue
        detail += f", {format_bytes(gpu.free)} free of {format_bytes(gpu.total)}"
        if gpu.free >= gpu.total / 2:
            yield ok("gpu", detail, **gpu._asdict())
        else:
            fix = "unless your workers hold it, stop what does (see nvidia-smi) or lower pool_limit"
            yield warning("gpu", detail, fix, **gpu._asdict())

    if problem:
        names = ", ".join(gpu.uuid if gpu.alias else str(gpu.card) for gpu in gpus) or "none"
        yield warning(
            "gpu",
            f"in {VISIBLE}={visible}, {problem}",
            f"list each GPU once, by index, UUID or MIG name; this machine has: {names}",
        )
    elif gpus and not chosen:
        yield warning("gpu", f"{VISIBLE}={visible} hides every GPU", f"unset {VISIBLE} to use them")
    elif not gpus:
        yield warning(
            "gpu",
            "the driver lists no GPU",
            "give the container a GPU (docker run --gpus all); in MIG mode, create an instance",
        )

    by_index = any(entry.strip().isdecimal() for entry in (visible or "").split(","))
    mixed = len({gpu.name for gpu in gpus if not gpu.alias}) > 1
    if by_index and mixed and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        yield warning(
            "gpu",
            "the cards differ, so CUDA may number them in another order than nvidia-smi",
            "set CUDA_DEVICE_ORDER=PCI_BUS_ID, or name the GPUs by UUID",
        )
