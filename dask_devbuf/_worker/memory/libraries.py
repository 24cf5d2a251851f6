"""Takes device memory back from the libraries that keep some between tasks."""

from __future__ import annotations

import sys
import threading
import weakref
from typing import Any

from dask_devbuf._backends.protocol import Backend
from dask_devbuf._compat import cudf
from dask_devbuf._device.thread import Effort, thread_state


class Libraries:
    """The base class, which does nothing. It serves a device that no other library uses."""

    def enter_task(self) -> None:
        """Note that this thread is about to run user code."""

    def leave_task(self) -> None:
        """Note that this thread has finished running user code."""

    def spill_one(self) -> bool:
        """Have one library free some device memory. False if none can."""
        return False

    def hand_back(self) -> None:
        """Let the libraries manage their own memory again, once the plugin's budget is removed."""


class GpuLibraries(Libraries):
    """Frees the device memory that CuPy and cuDF keep. Thread-safe.

    CuPy caches FFT plans for each thread, and a plan's work area is as large as its input. Such a
    cache has no lock, so only its own thread may clear it while that thread runs a task.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle_plans: weakref.WeakKeyDictionary[threading.Thread, Any]
        self._idle_plans = weakref.WeakKeyDictionary()

    def enter_task(self) -> None:
        with self._lock:
            self._idle_plans.pop(threading.current_thread(), None)

    def leave_task(self) -> None:
        # CuPy keeps the pinned memory of a finished upload until it is next asked for some.
        sys.modules["cupy"].cuda.alloc_pinned_memory(0)
        if (plans := _own_plans()) is not None:
            with self._lock:
                self._idle_plans[threading.current_thread()] = plans

    def spill_one(self) -> bool:
        with thread_state(effort=Effort.FREE_ONLY):
            return self._drop_plans() or cudf.spill_some()

    def hand_back(self) -> None:
        self._drop_plans()
        cudf.resume_spilling_on_demand()

    def _drop_plans(self) -> bool:
        with self._lock:
            caches = [*self._idle_plans.values(), _own_plans()]
            self._idle_plans.clear()
            caches = [cache for cache in caches if cache is not None]
            for cache in caches:
                cache.clear()
        return bool(caches)


def libraries_of(backend: Backend) -> Libraries:
    return GpuLibraries() if backend.identity() else Libraries()


def _own_plans() -> Any:
    """This thread's cache of FFT plans, or None if they hold no memory."""
    cache = sys.modules["cupy"].fft.config.get_plan_cache()
    return cache if cache.get_curr_memsize() else None
