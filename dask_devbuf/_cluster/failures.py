"""Keeps a failed task from holding device memory.

Dask keeps the exception and its traceback, in the task and in its log. Their frames hold
the task's arrays, and the frames of their callers hold its inputs.
"""

from __future__ import annotations

import traceback
from typing import Any

from distributed.protocol.serialize import Serialize, Serialized, serialize


def freeze(failure: dict[str, Any]) -> None:
    """Pickle the exception and the traceback in one of Dask's error messages, in place."""
    wrappers = {name: failure.get(name) for name in ("exception", "traceback")}
    live = {name: each for name, each in wrappers.items() if isinstance(each, Serialize)}
    for name, wrapper in live.items():
        failure[name] = Serialized(*serialize(wrapper.data, serializers=["pickle"]))
    for error in (failure.get("actual_exception"), *(each.data for each in live.values())):
        if isinstance(error, BaseException):
            drop_frames(error)
    for wrapper in live.values():
        wrapper.data = None


def drop_frames(error: BaseException, *, keep_lines: bool = False) -> None:
    """Make *error* and its causes let go of their frames, or just of the frames' locals."""
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        if (each := pending.pop()) is None or id(each) in seen:
            continue
        seen.add(id(each))
        if keep_lines:
            traceback.clear_frames(each.__traceback__)
        else:
            each.__traceback__ = None
        if isinstance(each, AttributeError):
            each.obj = None
        grouped = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        pending += [each.__cause__, each.__context__, *grouped]
