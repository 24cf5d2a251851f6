"""What Dask calls under ``array.backend = "devbuf"``, and for ``to_backend("devbuf")``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from dask.array.backends import ArrayBackendEntrypoint, array_creation_dispatch

from dask_devbuf._device.layout import device_dtype
from dask_devbuf._device.scheduler import current_device
from dask_devbuf._worker.steps import operands
from dask_devbuf.array import _random
from dask_devbuf.array._chunks import pooled
from dask_devbuf.array._convert import asarray
from dask_devbuf.array._meta import device_meta
from dask_devbuf.array._planned import map_chunks


def _upload(chunk: Any) -> Any:
    """A chunk of ``ones`` or ``full`` is a broadcast, so only one element travels."""
    return operands.uploaded(chunk, current_device())


def _on_device(name: str) -> Any:
    def create(*args: Any, **kwargs: Any) -> Any:
        x = getattr(array_creation_dispatch.dispatch("numpy"), name)(*args, **kwargs)
        has_own_type = any(kwargs.get(option) is not None for option in ("meta", "like"))
        if has_own_type or not operands.can_upload(np.empty(0, x.dtype)):
            return x
        meta = device_meta(x.ndim, device_dtype(x.dtype))
        return map_chunks(_upload, x, meta, name)

    create.__name__ = name
    return staticmethod(create)


class DevbufEntrypoint(ArrayBackendEntrypoint):
    @classmethod
    def to_backend_dispatch(cls) -> Callable[[Any], Any]:
        return pooled

    @classmethod
    def to_backend(cls, data: Any, **kwargs: Any) -> Any:
        return asarray(data, **kwargs)

    @property
    def RandomState(self) -> type:
        return _random.RandomState

    @property
    def default_bit_generator(self) -> type:
        return _random.DevicePCG64

    ones = _on_device("ones")
    zeros = _on_device("zeros")
    empty = _on_device("empty")
    full = _on_device("full")
    arange = _on_device("arange")
