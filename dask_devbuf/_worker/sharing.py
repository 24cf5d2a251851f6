"""Counts the worker processes that share a GPU, so that each takes only its part."""

from __future__ import annotations

import asyncio
import hashlib
import os
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path

import psutil

#: Workers that start together find each other within this many seconds of the last one.
QUIET_SECONDS = 1.0


async def count_sharers(undo: ExitStack, gpu: str) -> int:
    """Announce this process on *gpu* until *undo* closes; count all that have done so."""
    folder = Path(tempfile.gettempdir(), f"dask-devbuf-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    name = hashlib.sha256(gpu.encode()).hexdigest()[:16]
    mine = folder / f"{name}.{uuid.uuid4().hex}.{os.getpid()}"
    mine.touch()
    undo.callback(mine.unlink, missing_ok=True)

    known = 0
    # Workers of one process have an entry each, and one pool between them.
    while (count := len({e.suffix for e in folder.glob(f"{name}.*") if _alive(e)})) > known:
        known = count
        await asyncio.sleep(QUIET_SECONDS)
    return max(count, 1)


def _alive(entry: Path) -> bool:
    try:
        # A process younger than the file has only inherited a dead worker's id.
        process = psutil.Process(int(entry.suffix[1:]))
        if process.create_time() <= entry.stat().st_mtime + 2:
            return bool(process.status() != psutil.STATUS_ZOMBIE)
    except (psutil.Error, OSError, ValueError):
        pass
    entry.unlink(missing_ok=True)
    return False
