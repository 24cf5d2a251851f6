"""The log of counting mode. Tests read it through `tests.backends.stand_in.calls`."""

import asyncio
import os
import sys
import threading
from collections import deque
from contextlib import suppress

COUNTING = os.environ.get("DEVBUF_STAND_IN_COUNTING") == "1"
#: Copies up to this size are done as well as logged, so that probes and scalars arrive.
SMALL_COPY = 2**20

#: Finalizers make calls too, so this has no lock.
_entries = deque()


def note(name, nbytes=0, *, blocking=False, **details):
    if COUNTING:
        _entries.append(
            {
                "name": name,
                "nbytes": nbytes,
                "thread": threading.get_ident(),
                "thread_name": threading.current_thread().name,
                "on_loop": asyncio._get_running_loop() is not None,
                "blocking": blocking,
                "caller": _caller(),
                **details,
            }
        )


def skips_copy(nbytes):
    return COUNTING and nbytes > SMALL_COPY


def take():
    taken = []
    with suppress(IndexError):
        for _ in range(len(_entries)):
            taken.append(_entries.popleft())
    return taken


def _caller():
    frame = sys._getframe()
    while frame := frame.f_back:
        package, _, module = str(frame.f_globals.get("__name__")).partition(".")
        if package == "dask_devbuf" and not module.startswith("_backends"):
            path = frame.f_code.co_filename.rpartition("dask_devbuf/")[2]
            return f"{path}:{frame.f_lineno} {frame.f_code.co_name}"
    return None
