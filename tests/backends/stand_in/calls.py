"""What this process has asked of CUDA, in the stand-in's counting mode.

Kernels, memsets and copies of more than 1 MiB are logged instead of done, so the values of
arrays mean nothing. ``client.run(calls.take)`` gives the calls of each worker.
"""

import os
from typing import NamedTuple

from tests.backends.stand_in import COUNTING_VARIABLE


class Call(NamedTuple):
    #: "launch", "copy", "memset", "stream_sync", "event_sync", "device_sync", "pin", "unpin",
    #: "malloc" or "free"; or "send" or "receive", for a device frame that UCX moves.
    name: str
    #: 0 for a launch or a wait.
    nbytes: int
    #: The caller's ``threading.get_ident()``.
    thread: int
    thread_name: str
    #: Whether an event loop was running in that thread.
    on_loop: bool
    #: Whether a card can hold the thread up: a wait, the driver's allocating or freeing, or a
    #: copy that is synchronous or has pageable memory at one end.
    blocking: bool
    #: The innermost frame of the package above its backends, as "_device/pool.py:12 allocate".
    caller: str | None
    #: The memory that a copy reads, and that a copy or memset writes: "device", "pinned" or
    #: "pageable".
    source: str | None = None
    target: str | None = None
    #: The handle of the stream, for a call that names one. 0 is the default stream.
    stream: int | None = None
    #: The name of the kernel of a launch.
    kernel: str | None = None


def take():
    """The calls since the last `take`, oldest first. Safe from any thread."""
    if os.environ.get(COUNTING_VARIABLE) != "1":
        raise RuntimeError("this process is not on the stand-in in counting mode")
    import stand_in_log

    return [Call(**fields) for fields in stand_in_log.take()]
