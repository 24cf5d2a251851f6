"""Warns when a cluster's GPUs have NVLink, and its transfers cannot use it."""

from __future__ import annotations

import importlib
import warnings
from contextlib import suppress
from typing import Any

from distributed import Client, Worker

from dask_devbuf._compat import ucxx
from dask_devbuf._worker.agent import agents
from dask_devbuf._worker.transfer.proof import IPC


def warn_if_unused(client: Client) -> None:
    answers = client.run(_gpu_and_obstacle).values()
    obstacles = sorted({obstacle for _, obstacle in answers if obstacle})
    if obstacles and _count_linked({gpu for gpu, _ in answers}) > 1:
        warnings.warn(
            f"These GPUs have NVLink, but their data will go through the host: {obstacles[0]}.",
            RuntimeWarning,
            stacklevel=3,
        )


def _gpu_and_obstacle(dask_worker: Worker) -> tuple[str | None, str | None]:
    if (agent := agents.get(dask_worker.address)) is None:
        return None, None
    obstacle = None
    if not agent.route.direct:
        obstacle = agent.route.reason
    elif not ucxx.has_transport(IPC):
        obstacle = f"UCX lacks {IPC}; pass enable_nvlink=True, or add {IPC} to UCX_TLS"
    return agent.device.backend.identity(), obstacle


def _count_linked(buses: set[Any]) -> int:
    """How many of the cards on these PCI *buses* have a link that is up."""
    nvml, linked = importlib.import_module("pynvml"), set()
    with suppress(nvml.NVMLError):
        nvml.nvmlInit()
    for bus in buses:
        for link in range(nvml.NVML_NVLINK_MAX_LINKS):
            # It raises for a link that the card does not have, and for a slice of a card.
            with suppress(nvml.NVMLError):
                if nvml.nvmlDeviceGetNvLinkState(nvml.nvmlDeviceGetHandleByPciBusId(bus), link):
                    linked.add(bus)
    return len(linked)
