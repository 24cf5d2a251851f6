"""Workers that die, retire or restart, and work that is cancelled."""

import os
import signal
import socket
import time
from contextlib import ExitStack

import dask.array as da
import pytest
from distributed import wait
from distributed.comm.tcp import TCP

import dask_devbuf as db
import dask_devbuf.array as dba
from dask_devbuf._compat.patches import Patch
from tests.clusters import on_clusters
from tests.probes import address, ask, drop_everything, run, sent, status
from tests.support import MiB, eventually, values
from tests.tasks import make, matches

#: Far more than a socket's buffers take, so that the transfer cannot be over.
LARGE = 32
CLUSTERS = [{"backend": b, "protocol": p} for b in ("simulated", "cuda") for p in ("tcp", "ucx")]
#: A local cluster drops a worker for good if it is absent 15 s after an earlier death.
PATIENT = {"distributed.deploy.lost-worker-timeout": "1 day"}

pytestmark = on_clusters(*CLUSTERS, pool_limit="48 MiB", config=PATIENT)


def route_of(client):
    return "direct" if client.protocol == "ucx" else "staged"


def kill_when_data_is_due(pid, route):
    """Kill *pid* once this worker has read a large frame's header, but not the frame."""
    undo = ExitStack()

    def allocate(original, nbytes):
        if nbytes == LARGE * MiB:
            undo.close()
            os.kill(pid, signal.SIGKILL)
        return original(nbytes)

    if route == "direct":
        Patch.UCX_DEVICE_FRAMES.wrap(undo, allocate)
        Patch.UCX_HOST_FRAMES.wrap(undo, allocate)
    else:
        Patch.TCP_FRAMES.wrap(undo, allocate)


def both_are_back(client):
    def ready():
        try:
            return len(db.report(client).to_dict()) == 2
        except OSError:
            return False

    client.wait_for_workers(2, timeout=60)
    return eventually(ready, 60)


@pytest.mark.parametrize("victim", [0, 1], ids=["sender", "receiver"])
def test_a_worker_is_killed_in_the_middle_of_a_transfer(client, victim):
    source = run(client, make, 1, LARGE, on=0, allow_other_workers=True)
    wait(source)
    pid = ask(client, os.getpid, on=victim)
    ask(client, kill_when_data_is_due, pid, route_of(client), on=1)
    check = run(client, matches, source, 1, LARGE, on=1, allow_other_workers=True)
    assert check.result(timeout=90)
    assert both_are_back(client)
    assert ask(client, os.getpid, on=victim) != pid
    assert run(client, matches, run(client, make, 2, 4, on=0), 2, 4, on=1).result()


def break_the_next_reply():
    """Its first write to the socket fails at once, as when the receiver has just gone."""
    write = TCP.write

    async def broken(comm, message, *args, **kwargs):
        if type(message) is dict and message.keys() == {"status", "data"}:
            TCP.write = write
            comm.stream.socket.shutdown(socket.SHUT_WR)
        return await write(comm, message, *args, **kwargs)

    TCP.write = broken


def test_a_broken_pipe_leaves_the_sender_holding_nothing(client):
    if client.protocol == "ucx":
        pytest.skip("UCX has no pipe to break")
    source = run(client, make, 1, 4, on=0)
    wait(source)
    ask(client, break_the_next_reply)
    assert run(client, matches, source, 1, 4, on=1).result(timeout=90)
    assert "BrokenPipeError" in str(client.get_worker_logs())
    drop_everything(client)


def slow(chunk):
    time.sleep(0.02)
    return chunk + 1


def test_a_cancelled_computation_leaves_nothing_behind(client):
    x = dba.asarray(da.ones((4096, 4096), chunks=512)).persist()
    before = sent(client)
    y = (x + x.T).map_blocks(slow, dtype="f8").persist()
    assert eventually(lambda: sent(client) > before)
    client.cancel(y)
    assert values(x[::512].sum()) == 8 * 4096


@pytest.mark.slow
def test_five_restarts_each_give_working_plugins(client):
    for turn in range(5):
        source = run(client, make, turn, 4, on=0)
        assert run(client, matches, source, turn, 4, on=1).result()
        if turn:
            client.restart_workers([address(client, turn % 2)], timeout=90)
        else:
            client.restart(timeout=90)
        assert both_are_back(client)
        drop_everything(client)
    before = status(client)["sent"][route_of(client)]
    assert run(client, matches, run(client, make, 5, 4, on=0), 5, 4, on=1).result()
    assert status(client)["sent"][route_of(client)] == before + 4 * MiB


def test_a_retired_worker_hands_over_what_it_has_spilled(client):
    client.cluster.scale(3)
    client.wait_for_workers(3, timeout=60)
    assert eventually(lambda: len(db.report(client).to_dict()) == 3, 60)
    # Restricted to the worker that goes, so they could not be computed again.
    results = [run(client, make, seed, 4, on=2) for seed in range(16)]
    wait(results)
    assert status(client, 2)["spill"]["to_host"] >= 16 * MiB
    client.retire_workers([address(client, 2)])
    client.cluster.scale(2)
    assert len(db.report(client).to_dict()) == 2
    assert all(client.gather([run(client, matches, r, i, 4) for i, r in enumerate(results)]))
