"""Moves the arrays among a step's arguments, or in its result, to the device or the host."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tlz.functoolz import Compose

from dask_devbuf._backends.array_proxy import map_nested
from dask_devbuf._backends.cuda_rules import has_kernels
from dask_devbuf._backends.discovery import backend_of
from dask_devbuf._backends.protocol import Array
from dask_devbuf._compat.flox import scan_fields
from dask_devbuf._device.device import Device
from dask_devbuf._device.layout import Layout, repeated_like, without_repeats
from dask_devbuf._device.scheduler import current_device


def map_arrays(change: Callable[[Any], Any], value: Any) -> Any:
    """Apply *change* inside lists, tuples and dicts, and the records of flox's scans."""
    return map_nested(partial(_visit_record, change), value)


def _visit_record(change: Callable[[Any], Any], leaf: Any) -> Any:
    if not (fields := scan_fields(leaf)):
        return change(leaf)
    return replace(leaf, **{name: map_arrays(change, getattr(leaf, name)) for name in fields})


def map_operands(change: Callable[[Any], Any], value: Any) -> Any:
    """Like `map_arrays`, but also changes the arguments that a partial has bound."""
    return map_arrays(partial(_visit, change), value)


def _visit(change: Callable[[Any], Any], leaf: Any) -> Any:
    # A recursive closure would be a reference cycle, and keep the arrays that *change* holds.
    if type(leaf) is partial:
        func, args, keywords = map_operands(change, (leaf.func, leaf.args, leaf.keywords))
        return partial(func, *args, **keywords)
    if type(leaf) is Compose:
        return Compose([_visit(change, func) for func in reversed((leaf.first, *leaf.funcs))])
    return change(leaf)


def all_operands(value: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_operands(note, value)
    return found


def device_among(value: Any) -> Device | None:
    """The device of the first array in *value* that is not in the host's memory."""
    backend = next(filter(None, map(backend_of, all_operands(value))), None)
    return current_device(backend) if backend else None


def can_upload(value: object) -> bool:
    """Whether *value* is a plain numeric array. Masks, dates and strings stay on the host."""
    is_plain = isinstance(value, np.ndarray) and type(value) in (np.ndarray, np.memmap)
    return is_plain and has_kernels(value.dtype)  # type: ignore[attr-defined]


def upload(values: NDArray[Any], device: Device) -> Array:
    """Upload *values*. For a broadcast, such as ``zeros_like``, only the distinct data moves."""
    if not values.size:
        return device.upload(values)
    array = device.upload(without_repeats(values))
    if array.shape == values.shape:
        return array
    return device.view(array, repeated_like(Layout(array.shape, array.dtype), values))


def uploaded(value: Any, device: Device) -> Any:
    return map_operands(lambda leaf: upload(leaf, device) if can_upload(leaf) else leaf, value)


def upload_chunk(chunk: Any) -> Any:
    return uploaded(np.asarray(chunk) if np.isscalar(chunk) else chunk, current_device())


def downloaded(value: Any) -> Any:
    return map_operands(lambda leaf: download(leaf) if backend_of(leaf) else leaf, value)


def read_only_copies(value: Any) -> Any:
    """Like `downloaded`, but the copies are read-only, since a write to one would be lost."""
    return map_operands(
        lambda leaf: _read_only(download(leaf)) if backend_of(leaf) else leaf, value
    )


def _read_only(values: NDArray[Any]) -> NDArray[Any]:
    values.flags.writeable = False
    return values


def download(array: Array) -> NDArray[Any]:
    return current_device(backend_of(array)).to_numpy(array)


def download_pinned(array: Array) -> NDArray[Any]:
    """Download into pinned memory, for a copy that is only read and soon dropped."""
    layout, data = current_device(backend_of(array)).download(array)
    return layout.on_host(data)
