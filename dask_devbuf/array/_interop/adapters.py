"""Patches Dask, xarray and dask-image to accept device metas wherever they accept NumPy's.

A process that never makes a device meta has none of these patches. They are never undone, and
they leave alone a call that has no device array in it.
"""

from __future__ import annotations

import copyreg
import functools
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
from dask.array.core import Array as DaskArray
from dask.array.core import asarray

from dask_devbuf._backends import cuda_types
from dask_devbuf._backends.array_proxy import leaves, map_nested
from dask_devbuf._backends.discovery import backend_of
from dask_devbuf._backends.simulated import SimulatedArray
from dask_devbuf._compat import simulated
from dask_devbuf._compat.patches import Feature, Patch
from dask_devbuf._device.plain import FILL_MASK
from dask_devbuf._device.scheduler import current_device
from dask_devbuf._fallback import operands
from dask_devbuf._fallback.retries import Fallback, is_refusal
from dask_devbuf._fusion.fuser import Fuser
from dask_devbuf._options import Options
from dask_devbuf._worker import graphs
from dask_devbuf.array._interop.columns import adapt_frames
from dask_devbuf.array._interop.planned import with_host_chunks


def adapt_libraries(array_type: type) -> None:
    """Apply the patches for *array_type*. Call this whenever such a meta has been made."""
    _patch()
    if array_type is SimulatedArray:
        simulated.patch_for_graphs()
    else:
        copyreg.dispatch_table.setdefault(cuda_types.cupy_ufunc_type(), graphs.reduce_ufunc)
    # A worker that shares this process takes its own entry away when it closes.
    copyreg.dispatch_table.setdefault(array_type, graphs.reduce_on_client)


@functools.cache
def _patch() -> None:
    lasting = ExitStack()
    graphs.patch_graphs(lasting)
    if Feature.METAS.is_on():
        Patch.COMPUTE_META.wrap_everywhere(lasting, _compute_meta)
        for patch in (Patch.META_FROM_ARRAY, Patch.INFER_DTYPE):
            patch.wrap_everywhere(lasting, functools.partial(_or_else, _with_host_metas))
        for patch in (Patch.PARTIAL_REDUCE, Patch.BINCOUNT, Patch.SEARCHSORTED, Patch.UNIQUE):
            patch.wrap_everywhere(lasting, functools.partial(_or_else, _built_for_numpy))
        Patch.PARALLEL_SCAN.wrap_everywhere(lasting, _scan)
        Patch.CONCATENATE.wrap_everywhere(lasting, _join)
        Patch.STACK.wrap_everywhere(lasting, _join)
        Patch.ASSIGN.wrap(lasting, _assign)
    if Feature.NUMPY.is_on():
        Patch.TO_NUMPY.wrap(lasting, _to_numpy)
    if Feature.LOCAL.is_on():
        Patch.LOCAL_TASKS.wrap(lasting, _execute_locally)
    adapt_frames()
    if Feature.XARRAY.is_on():
        Patch.XARRAY_VALUES.wrap(lasting, _with_downloads)
        Patch.XARRAY_WRITES.wrap(lasting, _with_downloads)
    if Feature.DASK_IMAGE.is_on():
        Patch.IMAGE_WEIGHTS.wrap_everywhere(lasting, _check_weights)
        Patch.IMAGE_FILTERS.wrap(lasting, _choose_filter)


def _meta_of(value: Any) -> Any:
    return value._meta if isinstance(value, DaskArray) else value


def _backend_among(values: Any) -> str | None:
    return next(filter(None, (backend_of(_meta_of(leaf)) for leaf in leaves(values))), None)


def _on_host(value: Any) -> Any:
    """*value*, with NumPy arrays for device arrays, and for Dask arrays their metas."""
    return operands.downloaded(map_nested(_meta_of, value))


def _or_else(
    otherwise: Callable[..., Any], stock: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call *stock*, and if it refuses device metas, hand the call to *otherwise*."""
    try:
        return stock(*args, **kwargs)
    except Exception as error:
        if not (is_refusal(error) and _backend_among((args, kwargs))):
            raise
    return otherwise(stock, args, kwargs)


def _with_host_metas(stock: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return stock(*_on_host(args), **_on_host(kwargs))


def _built_for_numpy(stock: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Build the graph from NumPy metas, and give the result a device meta."""
    backend = _backend_among((args, kwargs))
    args, kwargs = _with_metas(operands.downloaded, (args, kwargs))
    upload = functools.partial(operands.uploaded, device=current_device(backend))
    return _with_metas(upload, stock(*args, **kwargs))


def _with_metas(change: Callable[[Any], Any], value: Any) -> Any:
    """Apply *change* to the arrays in *value*; for a Dask array, only to its meta."""

    def visit(x: Any) -> Any:
        if isinstance(x, DaskArray):
            return DaskArray(x.dask, x.name, x.chunks, meta=change(x._meta))
        return change(x)

    return map_nested(visit, value)


def _compute_meta(
    stock: Callable[..., Any], func: Any, dtype: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """If the device refuses *func*, infer with NumPy. The fallback uploads its result too."""
    if not (backend := _backend_among((args, kwargs))):
        return stock(func, dtype, *args, **kwargs)
    try:
        if (meta := stock(func, dtype, *args, **kwargs)) is not None:
            return meta
    except Exception as error:
        if not is_refusal(error):
            raise
    meta = stock(operands.downloaded(func), dtype, *_on_host(args), **_on_host(kwargs))
    if meta is None and dtype is not None:
        meta = np.empty(0, dtype)
    return operands.uploaded(meta, current_device(backend))


def _scan(
    stock: Callable[..., Any], func: Any, preop: Any, binop: Any, x: Any, *args: Any, **kwargs: Any
) -> Any:
    result = stock(func, preop, binop, x, *args, **kwargs)
    if result is None or not (backend := _backend_among(x)):
        return result
    upload = functools.partial(operands.uploaded, device=current_device(backend))
    return _with_metas(upload, result)


def _join(stock: Callable[..., Any], seq: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
    """Put all the members on the device, or all on the host, since joining moves no chunk."""
    members = list(seq)
    if backend := _backend_among(members):
        members = [asarray(x, allow_unknown_chunksizes=True) for x in members]
        if all(backend_of(x._meta) or operands.can_upload(x._meta) for x in members):
            members = [_with_device_chunks(x, backend) for x in members]
        else:
            members = [with_host_chunks(x) for x in members]
    return stock(members, *args, **kwargs)


def _with_device_chunks(x: DaskArray, backend: str) -> Any:
    if backend_of(x._meta):
        return x
    meta = current_device(backend).from_numpy(x._meta)
    return x.map_blocks(operands.upload_chunk, meta=meta, token="asarray")


def _to_numpy(stock: Callable[..., Any], x: DaskArray, *args: Any, **kwargs: Any) -> Any:
    def compute() -> Any:
        # The chunks may be on the device whatever the meta, as those of dask-image's labels are.
        return operands.downloaded(with_host_chunks(x).compute())

    return stock(SimpleNamespace(compute=compute), *args, **kwargs)


def _assign(stock: Callable[..., Any], x: DaskArray, index: Any, value: Any) -> None:
    """Refuse masked values, which Dask would upload without their mask."""
    if backend_of(x._meta) and isinstance(_meta_of(value), np.ma.MaskedArray):
        raise TypeError(f"device arrays cannot hold a mask: {FILL_MASK}; or call to_host")
    stock(x, index, value)


def _with_downloads(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return stock(*(operands.download(x) if backend_of(x) else x for x in args), **kwargs)


def _choose_filter(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    func = stock(*args, **kwargs)
    if isinstance(func, FunctionType) and func.__module__.startswith("cupy"):
        return graphs.Named(func.__module__, func.__name__)
    return func


def _check_weights(stock: Callable[..., Any], image: Any, *weights: Any) -> None:
    if not (_backend_among(image) and all(map(operands.can_upload, weights))):
        stock(image, *weights)


@functools.cache
def _local_fuser() -> Fuser:
    # The config is read late, so that a mistake in it cannot fail a task with no device array.
    return Fuser([], False, Fallback(allowed=lambda: Options.load().host_fallback))


def _execute_locally(
    stock: Callable[..., Any], key: Any, payload: Any, dumps: Any, loads: Any, *others: Any
) -> Any:
    """Run a task of Dask's local schedulers with the host fallback, but with no kernels."""

    def load(payload: Any) -> tuple[Any, Any]:
        task, data = loads(payload)
        return functools.partial(_local_fuser().run_uncounted, task), data

    return stock(key, payload, dumps, load, *others)
