"""Counts the worker processes that share a GPU, so that each takes only its part.

Each worker holds the lock of a file of its own. The kernel drops the lock when the process
dies, so a file that can be locked is a dead worker's.
"""

from __future__ import annotations

import asyncio
import hashlib
import os
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path

import locket

#: Workers that start together find each other within this many seconds of the last one.
QUIET_SECONDS = 1.0
#: Processes in containers that share the folder can have the same id.
_TOKEN = uuid.uuid4().hex


async def count_sharers(undo: ExitStack, gpu: str) -> int:
    """Announce this process on *gpu* until *undo* closes; count all that have done so."""
    folder = Path(tempfile.gettempdir(), f"dask-devbuf-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    name = hashlib.sha256(gpu.encode()).hexdigest()[:16]
    # The file takes its name once it is locked, or another worker could clear it away.
    draft = folder / uuid.uuid4().hex
    undo.enter_context(locket.lock_file(draft))
    mine = draft.rename(folder / f"{name}.{draft.name}.{_TOKEN}-{os.getpid()}")
    undo.callback(mine.unlink, missing_ok=True)

    known = 0
    # Workers of one process have an entry each, and one pool between them.
    while (count := len({e.suffix for e in folder.glob(f"{name}.*") if _alive(e)})) > known:
        known = count
        await asyncio.sleep(QUIET_SECONDS)
    return max(count, 1)


def _alive(entry: Path) -> bool:
    try:
        with locket.lock_file(entry, timeout=0):
            entry.unlink(missing_ok=True)
    except locket.LockError:
        return True
    return False
