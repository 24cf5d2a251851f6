import asyncio
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack

import pytest

from dask_devbuf._worker import sharing


@pytest.fixture
def undo(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(sharing, "QUIET_SECONDS", 0.02)
    with ExitStack() as undo:
        yield undo


@pytest.fixture
def other():
    """Another process, which lives until its input is closed."""
    with subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) as other:
        yield other
        other.kill()


def count(undo, gpu="card"):
    return asyncio.run(sharing.count_sharers(undo, gpu))


def announce(tmp_path, pid):
    """Leave what the process *pid* would, on the card that this process has announced."""
    ours = next(tmp_path.glob(f"*/*.{os.getpid()}"))
    entry = ours.with_suffix(f".{pid}")
    entry.touch()
    return entry


def test_only_processes_on_the_same_card_count(undo, tmp_path, other):
    assert count(undo) == 1
    announce(tmp_path, other.pid)
    assert (count(undo), count(undo, "another card")) == (2, 1)


def test_a_worker_that_starts_a_moment_later_is_counted(undo, tmp_path, other):
    async def together():
        asyncio.get_running_loop().call_soon(announce, tmp_path, other.pid)
        return await sharing.count_sharers(undo, "card")

    assert asyncio.run(together()) == 2


@pytest.mark.parametrize("fate", ["killed", "id reused"])
def test_what_a_dead_worker_left_is_cleared_away(undo, tmp_path, other, fate):
    count(undo)
    entry = announce(tmp_path, other.pid)
    if fate == "killed":
        other.kill()
        other.wait()
    else:
        os.utime(entry, (0, 0))
    assert count(undo) == 1
    assert not entry.exists()


def test_a_process_is_announced_until_its_last_worker_leaves(undo, tmp_path):
    with ExitStack() as first:
        assert (count(first), count(undo)) == (1, 1)
    assert list(tmp_path.glob("*/*"))
    undo.close()
    assert not list(tmp_path.glob("*/*"))
