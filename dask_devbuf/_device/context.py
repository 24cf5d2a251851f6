"""`DeviceContext`: the value that identifies a device."""

from __future__ import annotations

import operator
from dataclasses import dataclass

from dask_devbuf._backends.discovery import resolve_backend
from dask_devbuf._options import BACKENDS, choose


@dataclass(frozen=True)
class DeviceContext:
    """A backend and a device on it. ``backend="auto"`` is resolved on construction."""

    backend: str = "auto"
    device_id: int = 0

    def __post_init__(self) -> None:
        if operator.index(self.device_id) < 0:
            raise ValueError(f"device_id must not be negative, got {self.device_id}")
        backend = resolve_backend(choose("backend", self.backend, BACKENDS))
        object.__setattr__(self, "backend", backend)
