"""What Dask calls under ``array.backend = "devbuf"``, and for ``to_backend("devbuf")``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import dask
from dask.array.backends import ArrayBackendEntrypoint, array_creation_dispatch

from dask_devbuf.array._automatic import automatic_bytes
from dask_devbuf.array._chunks import pooled
from dask_devbuf.array._interop import random
from dask_devbuf.array._io.convert import asarray, with_uploads


def _on_device(name: str) -> Any:
    def create(*args: Any, **kwargs: Any) -> Any:
        stock = getattr(array_creation_dispatch.dispatch("numpy"), name)
        x = stock(*args, **kwargs)
        if "auto" in str(kwargs.get("chunks", "auto")):
            # Only now is the array's size known.
            with dask.config.set({"array.chunk-size": automatic_bytes(x.nbytes)}):
                x = stock(*args, **kwargs)
        has_own_type = any(kwargs.get(option) is not None for option in ("meta", "like"))
        return x if has_own_type else with_uploads(x, name)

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
        return random.RandomState

    @property
    def default_bit_generator(self) -> type:
        return random.DevicePCG64

    ones = _on_device("ones")
    zeros = _on_device("zeros")
    empty = _on_device("empty")
    full = _on_device("full")
    arange = _on_device("arange")
