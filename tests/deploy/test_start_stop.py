"""Clusters that start and stop again and again, and one very large buffer."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import dask_devbuf as db
from tests.clusters import cluster_client, markers_for
from tests.probes import run, status
from tests.support import need

pytestmark = pytest.mark.slow

SCRIPT = """
import logging, multiprocessing, sys
import distributed
from tests.clusters import cluster_client
from tests.probes import run
from tests.tasks import make, matches

# Dask logs this with or without the plugin, if a heartbeat is under way when a worker closes.
logging.getLogger("distributed.worker").addFilter(
    lambda record: "with scheduler during heartbeat" not in record.getMessage()
)

if __name__ == "__main__":
    backend, protocol, rounds = sys.argv[1:]
    options = {"protocol": protocol, "n_workers": 1, "pool_limit": "4 MiB"}
    # A forked worker skips the interpreter's exit, where UCX and CUDA may hang or complain.
    spawn = (backend, protocol) != ("simulated", "tcp")
    for turn in range(int(rounds)):
        with cluster_client(backend, spawn=spawn, **options) as client:
            # Still held, and partly spilled, when the cluster stops.
            results = [run(client, make, seed) for seed in range(6)]
            distributed.wait(results)
            assert run(client, matches, results[0], 0).result()
        assert not multiprocessing.active_children()
    print("done")
"""
ROUNDS = [
    ("simulated", "tcp", 20),
    ("simulated", "ucx", 1),
    ("cuda", "tcp", 3),
    ("cuda", "ucx", 2),
]


@pytest.mark.parametrize(
    "settings", [pytest.param(row, id="-".join(row[:2]), marks=markers_for(*row)) for row in ROUNDS]
)
def test_starts_and_stops_are_prompt_and_quiet(settings, tmp_path):
    (script := tmp_path / "again.py").write_text(SCRIPT)
    paths = [str(Path(__file__).parents[2]), *sys.path]
    done = subprocess.run(
        [sys.executable, str(script), *map(str, settings)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), "UCX_WARN_UNUSED_ENV_VARS": "n"},
        capture_output=True,
        text=True,
        # A stop that hangs waits out one of Dask's timeouts, of 30 seconds, in each round.
        timeout=200,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "done\n", "")


HUGE = 2**31 + 4096
MARKS = [0, 2**31 - 1, 2**31, HUGE - 1]


def huge_buffer():
    buffer = db.DeviceBuffer(HUGE)
    buffer.array()[MARKS] = [1, 2, 3, 4]
    return buffer


def test_a_buffer_of_over_2_gib_crosses_between_workers():
    short = psutil.virtual_memory().available < 6 * 2**30
    need("memory", "6 GiB of free memory" if short else None)
    with cluster_client("host", memory_limit="5 GiB", pool_limit="2.25 GiB") as client:
        source = run(client, huge_buffer, on=0)
        found = run(client, lambda buffer: (buffer.size, buffer.array()[MARKS]), source, on=1)
        size, marks = found.result()
        assert size == HUGE
        np.testing.assert_array_equal(marks, [1, 2, 3, 4])
        assert status(client)["sent"]["direct"] == HUGE


def test_a_script_without_a_main_guard_ends_and_is_told_so(tmp_path):
    start = "dask_devbuf.local_cluster(n_workers=1, dashboard_address='127.0.0.1:0')"
    (script := tmp_path / "script.py").write_text(f"import dask_devbuf\n{start}\n")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=100)
    assert done.returncode
    assert 'under `if __name__ == "__main__":`' in done.stderr.splitlines()[0]
