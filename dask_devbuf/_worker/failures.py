"""Keeps a failure from holding device memory until the next garbage collection.

Reporting an exception leaves its frames in a reference cycle, and with them the arrays.
"""

from __future__ import annotations

import traceback
from typing import Any

from dask_devbuf._compat.distributed import forget_inputs


def drop_locals(error: BaseException) -> None:
    """Empty the finished frames of *error* and its causes. Their lines can still be shown."""
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        if (each := pending.pop()) is None or id(each) in seen:
            continue
        seen.add(id(each))
        forget_inputs(each.__traceback__)
        traceback.clear_frames(each.__traceback__)
        if isinstance(each, AttributeError):
            each.obj = None
        grouped = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        pending += [each.__cause__, each.__context__, *grouped]


async def run_async_task(run: Any, *args: Any) -> Any:
    """Async tasks bypass the executor, where the same is done for the others."""
    message = await run(*args)
    if message["op"] == "task-erred":
        drop_locals(message["actual_exception"])
    return message
