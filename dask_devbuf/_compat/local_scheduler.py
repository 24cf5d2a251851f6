"""What Dask's local schedulers keep private. tests/array/test_convert.py pins it."""

from __future__ import annotations

import inspect

from dask.local import execute_task


def in_local_task() -> bool:
    """Whether the caller is in a task of the synchronous, threaded or process scheduler."""
    # They set nothing that a task could read, so only the stack tells.
    frame = inspect.currentframe()
    while frame and frame.f_code is not execute_task.__code__:
        frame = frame.f_back
    return frame is not None
