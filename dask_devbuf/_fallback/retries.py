"""Makes a library's step work on device chunks as it does on NumPy's.

A pure step is tried as it is, then with its host operands uploaded, and last on the host. One that
writes to a file or a store is made once, on the host. Any other is made once, as it is.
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
from dask_devbuf._steps import known
from dask_devbuf._timesheet import Cause, Spending
from dask_devbuf._tracebacks import drop_locals

logger = logging.getLogger(__name__)

#: How array libraries turn down an argument. A lack of memory or a CUDA error is none of these.
REFUSALS = (TypeError, ValueError, AttributeError, LookupError, NotImplementedError)
ADVICE = (
    "dask-devbuf gave this function device arrays, which follow CuPy's rules. If it needs NumPy "
    "arrays, call it on dask_devbuf.array.to_host(x), or on x.devbuf.to_host() in xarray. If it "
    "mixes in NumPy arrays, convert those with numpy.asarray(values, like=chunk)."
)


class Step(NamedTuple):
    func: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]

    def make(self) -> Any:
        return self.func(*self.args, **self.kwargs)


def is_refusal(error: BaseException) -> bool:
    # Numba's errors have no built-in base, and it is what numbagg and flox compile with.
    return isinstance(error, REFUSALS) or type(error).__module__.startswith("numba.")


class Fallback:
    """One for each worker. Thread-safe."""

    def __init__(self, *, allowed: bool | Callable[[], bool]) -> None:
        """If *allowed* is a function, it is asked only when a step is about to run on the host."""
        self._allowed = allowed
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()

    def counts(self) -> dict[str, int]:
        """The report's ``host_steps``."""
        with self._lock:
            return dict(self._counts)

    def make(self, step: Step) -> Any:
        name = known.full_name(step.func)
        if name == known.STORE:
            return _for_store(step).make()
        if name == known.SETITEM and (device := operands.device_among(step.args)):
            return self._assign(step, device)
        if effects.is_writer(step.func, step.args) and (device := _device_to_leave(step)):
            return self._write(step, device)
        try:
            return step.make()
        except Exception as error:
            if not is_refusal(error) or not (device := operands.device_among(step)):
                raise
            if (author := author_of(step)) is Author.UNPROVEN:
                _advise(error)
                raise
            given = operands.all_operands(step)
            # A write into a copy would be lost, so the step runs where its destination is.
            written = destinations(*step)
            is_mixed = any(map(operands.can_upload, given)) and all(map(backend_of, written))
            is_tied = author is Author.DEVICE_LIBRARY or any(map(backend_of, written))
            if is_tied and not is_mixed:
                raise
            reason = _summary(error)
        # Out here, the error no longer keeps the temporaries of the first try.
        if is_mixed:
            try:
                return operands.uploaded(step, device).make()
            except Exception as error:
                if not is_refusal(error) or is_tied:
                    raise
                reason = _summary(error)
        return self._on_host(step, device, reason)

    def _assign(self, step: Step, device: Device) -> Any:
        """Dask marks the indices of other chunks with a value that it looks for only on the host.

        CuPy would take that mark for a position, and wrap it round.
        """
        target, value, indices = step.args
        step = step._replace(args=[target, value, indices := operands.downloaded(indices)])
        if np.ndim(value) and any(map(_has_repeats, indices, target.shape)):
            return self._on_host(step, device, "a device writes to a repeated index in any order")
        try:
            return step.func(*operands.uploaded([target, value], device), list(indices))
        except REFUSALS as error:
            reason = _summary(error)
        return self._on_host(step, device, reason)

    def _write(self, step: Step, device: Device) -> Any:
        """A try on the device could leave the file half written, so there is none."""
        if effects.is_numpy_save(step.func):
            return operands.read_only_copies(step).make()
        return self._on_host(step, device, "it needs NumPy arrays", operands.read_only_copies)

    def _on_host(
        self,
        step: Step,
        device: Device,
        reason: str,
        download: Callable[[Step], Step] = operands.downloaded,
    ) -> Any:
        name = known.label(step.func, step.kwargs)
        self._check_allowed(name, reason)
        with Spending(Cause.HOST_STEPS, name):
            # If NumPy raises too, that error is the real one, and the step is not counted.
            result = download(step).make()
            self._count(name, reason)
            return operands.map_arrays(lambda part: _returned(part, device), result)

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


#: That of the task which is running.
current_fallback: ContextVar[Fallback | None] = ContextVar("current_fallback", default=None)


def host_step(name: str, reason: str) -> Spending:
    """Count a step of this package's that runs on the host, and charge the ``with`` block."""
    if fallback := current_fallback.get():
        fallback.note(name, reason)
    return Spending(Cause.HOST_STEPS, name)


def _returned(part: Any, device: Device) -> Any:
    values = np.asarray(part) if isinstance(part, np.generic) else part
    return device.upload(values) if operands.can_upload(values) else part


def _device_to_leave(step: Step) -> Device | None:
    """None if the step has no device array, or may hand one to a user's function."""
    functions = filter(callable, operands.all_operands(step))
    return None if any(map(is_users, functions)) else operands.device_among(step)


def _for_store(step: Step) -> Step:
    chunk, target, *others = step.args
    if not backend_of(chunk) or backend_of(target):
        return step
    return step._replace(args=[operands.download_pinned(chunk), target, *others])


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
    # Not add_note, which an exception that refuses to have attributes set would fail.
    notes = vars(error).setdefault("__notes__", [])
    if ADVICE not in notes:
        notes.append(ADVICE)
