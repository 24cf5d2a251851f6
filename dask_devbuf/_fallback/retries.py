"""Makes a library's step work on device chunks as it does on NumPy's.

A pure step is tried as it is, then with its host operands uploaded, and last on the host. For
example, CuPy refuses ``np.nanquantile``, so the chunk is downloaded, NumPy computes the quantiles,
and the result is uploaded. A step that writes to a file or a store runs once, on the host. Any
other step runs once, as it is.
"""

from __future__ import annotations

import logging
import threading
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from dask_devbuf._backends.discovery import backend_of
from dask_devbuf._device.device import Device
from dask_devbuf._fallback import effects, operands
from dask_devbuf._fallback.authors import Author, author_of, is_users
from dask_devbuf._fallback.destinations import destinations
from dask_devbuf._steps.recognition import label, record_of
from dask_devbuf._steps.record import Effect
from dask_devbuf._timesheet import Cause, Spending
from dask_devbuf._tracebacks import drop_locals

logger = logging.getLogger(__name__)

#: The errors by which array libraries refuse an argument. A CUDA error or MemoryError is not one.
REFUSALS = (TypeError, ValueError, AttributeError, LookupError, NotImplementedError)
ADVICE = (
    "dask-devbuf gave this function device arrays, which follow CuPy's rules. If it needs NumPy "
    "arrays, call it on dask_devbuf.array.to_host(x), or on x.devbuf.to_host() in xarray. If it "
    "mixes in NumPy arrays, convert those with numpy.asarray(values, like=chunk)."
)


class BoundCall(NamedTuple):
    """A step's function, with the values of its arguments."""

    func: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]

    def make(self) -> Any:
        return self.func(*self.args, **self.kwargs)


def is_refusal(error: BaseException) -> bool:
    # Numba's errors have no built-in base, and numbagg and flox compile with Numba.
    return isinstance(error, REFUSALS) or type(error).__module__.startswith("numba.")


class Fallback:
    """Makes a worker's steps, and counts those that run on the host. It is thread-safe."""

    def __init__(self, *, allowed: bool | Callable[[], bool]) -> None:
        """If *allowed* is a function, it is asked only when a step is about to run on the host."""
        self._allowed = allowed
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()

    def counts(self) -> dict[str, int]:
        """The report's ``host_steps``."""
        with self._lock:
            return dict(self._counts)

    def make(self, call: BoundCall) -> Any:
        record = record_of(call.func)
        if record.effect is Effect.WRITES_STORE:
            return _for_store(call).make()
        if record.assigns and (device := operands.device_among(call.args)):
            return self._assign(call, device)
        is_writer = not record.is_pure and effects.is_writer(call.func, call.args)
        if is_writer and (device := _device_to_leave(call)):
            return self._write(call, device)
        try:
            return call.make()
        except Exception as error:
            if not is_refusal(error) or not (device := operands.device_among(call)):
                raise
            if (author := author_of(call)) is Author.UNPROVEN:
                _advise(error)
                raise
            given = operands.all_operands(call)
            # A write into a copy would be lost, so the step runs where its destination is.
            written = destinations(*call)
            is_mixed = any(map(operands.can_upload, given)) and all(map(backend_of, written))
            needs_device = author is Author.DEVICE_LIBRARY or any(map(backend_of, written))
            if needs_device and not is_mixed:
                raise
            reason = _summary(error)
        # Retry outside `except`, so that the traceback no longer keeps the first try's arrays.
        if is_mixed:
            try:
                return operands.uploaded(call, device).make()
            except Exception as error:
                if not is_refusal(error) or needs_device:
                    raise
                reason = _summary(error)
        return self._on_host(call, device, reason)

    def _assign(self, call: BoundCall, device: Device) -> Any:
        """Make Dask's assignment to a chunk, with the indices on the host.

        Dask marks indices that belong to other chunks with a value that it looks for only in NumPy
        arrays. CuPy would take that value for a position, and wrap it round.
        """
        target, value, indices = call.args
        call = call._replace(args=[target, value, indices := operands.downloaded(indices)])
        # A client with NumPy metas does not know that the chunk is on a device, so it allows this.
        if isinstance(value, np.ma.MaskedArray):
            return self._on_host(call, device, "a device cannot hold a mask")
        if np.ndim(value) and any(map(_has_repeats, indices, target.shape)):
            return self._on_host(call, device, "a device writes to a repeated index in any order")
        try:
            return call.func(*operands.uploaded([target, value], device), list(indices))
        except REFUSALS as error:
            reason = _summary(error)
        return self._on_host(call, device, reason)

    def _write(self, call: BoundCall, device: Device) -> Any:
        """Make a writer on the host. A try on the device could leave its file half written."""
        if effects.is_numpy_save(call.func):
            return operands.read_only_copies(call).make()
        return self._on_host(call, device, "it needs NumPy arrays", operands.read_only_copies)

    def _on_host(
        self,
        call: BoundCall,
        device: Device,
        reason: str,
        download: Callable[[BoundCall], BoundCall] = operands.downloaded,
    ) -> Any:
        name = label(call.func, call.kwargs)
        self._check_allowed(name, reason)
        with Spending(Cause.HOST_STEPS, name):
            # If NumPy raises too, that error is the real one, and the step is not counted.
            result = download(call).make()
            self._count(name, reason)
            return operands.map_arrays(lambda part: _uploaded_result(part, device), result)

    def note(self, name: str, reason: str) -> None:
        """Count a step that is about to run on the host, or raise if none may."""
        self._check_allowed(name, reason)
        self._count(name, reason)

    def _check_allowed(self, name: str, reason: str) -> None:
        if not (self._allowed() if callable(self._allowed) else self._allowed):
            raise TypeError(
                f"the device refused the step {name} ({reason}), and host_fallback is off: "
                "turn it on, or call dask_devbuf.array.to_host before this step"
            )

    def _count(self, name: str, reason: str) -> None:
        with self._lock:
            self._counts[name] += 1
            is_first = self._counts[name] == 1
        if is_first:
            logger.warning("The step %s runs on the host. The device said: %s", name, reason)


#: The fallback of the running task.
current_fallback: ContextVar[Fallback | None] = ContextVar("current_fallback", default=None)


def host_step(name: str, reason: str) -> Spending:
    """Count a step of this package's that runs on the host, and charge the ``with`` block."""
    if fallback := current_fallback.get():
        fallback.note(name, reason)
    return Spending(Cause.HOST_STEPS, name)


def _uploaded_result(part: Any, device: Device) -> Any:
    values = np.asarray(part) if isinstance(part, np.generic) else part
    return device.upload(values) if operands.can_upload(values) else part


def _device_to_leave(call: BoundCall) -> Device | None:
    """The device of the step's arrays; None if it has none, or may pass one to a user's code."""
    functions = filter(callable, operands.all_operands(call))
    return None if any(map(is_users, functions)) else operands.device_among(call)


def _for_store(call: BoundCall) -> BoundCall:
    """Download the chunk that Dask is about to store, unless the target is on the device."""
    chunk, target, *others = call.args
    if not backend_of(chunk) or backend_of(target):
        return call
    return call._replace(args=[operands.download_pinned(chunk), target, *others])


def _has_repeats(index: object, length: int) -> bool:
    if not isinstance(index, np.ndarray) or index.dtype == bool:
        return False
    inside = index[index < length]
    return len(np.unique(inside)) < len(inside)


def _summary(error: Exception) -> str:
    drop_locals(error)
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def _advise(error: Exception) -> None:
    # add_note would fail on an exception whose attributes cannot be set.
    notes = vars(error).setdefault("__notes__", [])
    if ADVICE not in notes:
        notes.append(ADVICE)
