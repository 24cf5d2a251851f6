"""The generators that Dask's random functions use under ``array.backend = "devbuf"``.

CuPy draws on a GPU. On the other backends the values are those of NumPy, for the same seed.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import numpy as np

from dask_devbuf._backends import cuda_random
from dask_devbuf._backends.discovery import can_run
from dask_devbuf._compat.patches import Feature, Patch
from dask_devbuf._device.scheduler import current_device
from dask_devbuf._fallback import operands
from dask_devbuf._fallback.retries import host_step
from dask_devbuf.array._io.convert import with_uploads
from dask_devbuf.array._meta import chunk_backend, device_meta


class DevicePCG64(np.random.PCG64):
    """Marks a generator as ours."""


class _Draws:
    """Wraps a NumPy generator, so that its methods return arrays of the current backend."""

    def __init__(self, source: np.random.Generator | np.random.RandomState) -> None:
        self._source = source

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(self._draw, name)

    def _draw(self, name: str, *args: Any, size: Any = None, **kwargs: Any) -> Any:
        on_host = getattr(self._source, name)
        backend, shape = chunk_backend(), () if size is None else tuple(np.atleast_1d(size))
        shape = tuple(map(int, shape))
        if backend == "cuda" and shape and math.prod(shape):
            if cuda_random.can_draw(name, args, kwargs):
                # NumPy checks the parameters, which CuPy does not.
                dtype = on_host(*args, size=0, **kwargs).dtype
                seed = int.from_bytes(self._source.bytes(8))
                return cuda_random.draw(seed, name, args, kwargs, shape, dtype)
            with host_step(f"random.{name}", "CuPy does not draw it with these parameters"):
                return _drawn_on_host(on_host, backend, args, kwargs | {"size": size})
        return _drawn_on_host(on_host, backend, args, kwargs | {"size": size})


def _drawn_on_host(draw: Any, backend: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    values = draw(*operands.downloaded(args), **operands.downloaded(kwargs))
    if backend == "host" or not can_run(backend):
        return values
    values = np.asarray(values)
    if not values.size:
        return device_meta(values.ndim, values.dtype).reshape(values.shape)
    return operands.uploaded(values, current_device(backend))


class RandomState(_Draws):
    def __init__(self, seed: Any = None) -> None:
        super().__init__(np.random.RandomState(seed))


def _default_rng(bit_generator: DevicePCG64 | None = None) -> _Draws:
    return _Draws(np.random.default_rng(bit_generator))


def _choose(stock: Callable[..., Any], state: Any, *args: Any, **kwargs: Any) -> Any:
    """Choose with NumPy and upload, since Dask's tasks for ``choice`` forget their backend."""
    ours = [name for name, value in vars(state).items() if value is RandomState]
    if not ours:
        return stock(state, *args, **kwargs)
    on_host = copy.copy(state)
    vars(on_host).update(dict.fromkeys(ours, np.random.RandomState))
    return with_uploads(stock(on_host, *args, **kwargs), "choice")


#: Dask looks for ``random.default_rng`` in the package that a bit generator comes from.
NAMESPACE = SimpleNamespace(default_rng=_default_rng, RandomState=RandomState)
if Feature.CHOICE.is_on():
    Patch.RANDOM_CHOICE.wrap(ExitStack(), _choose)
