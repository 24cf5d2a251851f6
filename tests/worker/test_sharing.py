import asyncio
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack

import pytest

from dask_devbuf._worker import sharing

WORKER = """
import asyncio, contextlib, os, runpy, sys, tempfile
tempfile.tempdir = sys.argv[2]
os.getpid = lambda: int(sys.argv[3])
count_sharers = runpy.run_path(sys.argv[1])["count_sharers"]
with contextlib.ExitStack() as undo:
    # The first step announces the process, and then sleeps.
    async def announce():
        task = asyncio.create_task(count_sharers(undo, "card"))
        await asyncio.sleep(0)
    asyncio.run(announce())
    print(flush=True)
    input()
"""


@pytest.fixture
def undo(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(sharing, "QUIET_SECONDS", 0.02)
    with ExitStack() as undo:
        yield undo


@pytest.fixture
def start_other(tmp_path):
    """Starts a process on the card. It has this one's id, as in another container it might."""
    with ExitStack() as stack:

        def start():
            command = [sys.executable, "-c", WORKER, sharing.__file__, tmp_path, str(os.getpid())]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            other = stack.enter_context(subprocess.Popen(command, **pipes))
            stack.callback(other.kill)
            assert other.stdout.readline()
            return other

        yield start


def count(undo, gpu="card"):
    return asyncio.run(sharing.count_sharers(undo, gpu))


def test_only_processes_on_the_same_card_count(undo, start_other):
    assert count(undo) == 1
    start_other()
    assert (count(undo), count(undo, "another card")) == (2, 1)


def test_a_worker_that_starts_a_moment_later_is_counted(undo, start_other):
    async def together():
        asyncio.get_running_loop().call_soon(start_other)
        return await sharing.count_sharers(undo, "card")

    assert asyncio.run(together()) == 2


def test_what_a_dead_worker_left_is_cleared_away(undo, tmp_path, start_other):
    other = start_other()
    other.kill()
    other.wait()
    (entry,) = tmp_path.glob("*/*")
    assert count(undo) == 1
    assert not entry.exists()


def test_a_process_is_announced_until_its_last_worker_leaves(undo, tmp_path):
    with ExitStack() as first:
        assert (count(first), count(undo)) == (1, 1)
    assert list(tmp_path.glob("*/*"))
    undo.close()
    assert not list(tmp_path.glob("*/*"))
