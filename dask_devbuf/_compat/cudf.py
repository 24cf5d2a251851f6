"""Keeps cuDF within the plugin's budget, whether it is imported before the plugin or after."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from dask.sizeof import sizeof

from dask_devbuf._compat.patches import Feature, Patch


def patch_cudf(undo: ExitStack) -> None:
    """Adapt cuDF until *undo* closes. This never imports cuDF, which takes seconds."""
    waiting = [undo.enter_context(ExitStack())]

    def set_allocator(stock: Callable[..., None], allocator: Any = None) -> None:
        # cuDF sets RMM's allocator, which draws on the same budget as ours but recycles nothing.
        if getattr(allocator, "__name__", None) != "rmm_cupy_allocator":
            stock(allocator)
        adapt_if_imported()

    def adapt_if_imported() -> None:
        if waiting and hasattr(sys.modules.get("cudf"), "set_option"):
            _adapt(waiting.pop(), sys.modules["cudf"])

    # Setting CuPy's allocator is the last thing that cuDF does as it is imported.
    Patch.CUPY_ALLOCATOR.wrap(undo, set_allocator)
    adapt_if_imported()


def _adapt(undo: ExitStack, cudf: Any) -> None:
    sizeof.register((cudf.DataFrame, cudf.Series, cudf.Index), _size_of)
    # With cuDF's spilling on, dask-cuda leaves out the serializers by which we find frames.
    importlib.import_module("cudf.comm.serialize")
    # `spill_some` takes the place of cuDF's callback, which cannot be stacked on ours.
    if Feature.CUDF.is_on():
        Patch.CUDF_SPILL_ON_DEMAND.replace(undo, lambda: None)


def _size_of(frame: Any) -> int:
    """The bytes of a cuDF object. ``DataFrame.memory_usage`` would allocate on the device."""
    if not hasattr(frame, "columns"):
        return int(frame.memory_usage())
    return int(sum(column.memory_usage for column in frame._columns) + frame.index.memory_usage())


def _manager() -> Any:
    """cuDF's spill manager, if it has one that is to spill when memory runs out."""
    module = sys.modules.get(Patch.CUDF_SPILL_ON_DEMAND.path)
    manager = getattr(module, "_global_manager", None)
    return manager if manager and sys.modules["cudf"].get_option("spill_on_demand") else None


def spill_some() -> bool:
    """Have cuDF spill its least recently used buffer. False if it has none to spill."""
    return bool((manager := _manager()) and manager.spill_device_memory(nbytes=1))


def resume_spilling_on_demand() -> None:
    """Reinstall cuDF's out-of-memory callback, once the plugin's own has been removed."""
    if _manager() and Feature.CUDF.is_on():
        # cuDF raises this if its callback was installed before the plugin was.
        with suppress(ValueError):
            Patch.CUDF_SPILL_ON_DEMAND.get()()
