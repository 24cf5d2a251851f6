"""Workers that die, retire or restart, and work that is cancelled."""

import os
import signal
import time
from contextlib import ExitStack

import dask
import dask.array as da
import pytest
from distributed import wait

import dask_devbuf as db
import dask_devbuf.array as dba
from dask_devbuf._compat.patches import Patch
from tests.cluster.rig import (
    address,
    ask,
    combinations,
    drop_everything,
    make,
    matches,
    run,
    skip_unless_available,
    status,
    within_limit,
)
from tests.support import MiB, cluster_client, eventually, total, values

#: Far more than a socket's buffers take, so that the transfer cannot be over.
LARGE = 32


@pytest.fixture(scope="module", params=combinations(("simulated", "tcp"), ("cuda", "tcp")))
def shared(request):
    yield from cluster(*request.param)


def cluster(backend, protocol):
    skip_unless_available(backend, protocol)
    with (
        # A local cluster drops a worker for good if it is absent 15 s after an earlier death.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1 day"}),
        cluster_client(backend, protocol=protocol, pool_limit="48 MiB") as client,
    ):
        client.route = "direct" if protocol == "ucx" else "staged"
        yield client


@pytest.fixture
def client(shared):
    yield shared
    assert within_limit(shared)
    drop_everything(shared)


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
    ask(client, kill_when_data_is_due, pid, client.route, on=1)
    check = run(client, matches, source, 1, LARGE, on=1, allow_other_workers=True)
    assert check.result(timeout=90)
    assert both_are_back(client)
    assert ask(client, os.getpid, on=victim) != pid
    assert run(client, matches, run(client, make, 2, 4, on=0), 2, 4, on=1).result()


def sent(client):
    return total(client, "sent", "staged") + total(client, "sent", "direct")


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
    before = status(client)["sent"][client.route]
    assert run(client, matches, run(client, make, 5, 4, on=0), 5, 4, on=1).result()
    assert status(client)["sent"][client.route] == before + 4 * MiB


def test_a_retired_worker_hands_over_what_it_has_spilled(client):
    # Restricted to the worker that goes, so they could not be computed again.
    results = [run(client, make, seed, 4, on=0) for seed in range(16)]
    wait(results)
    assert status(client)["spill"]["to_host"] >= 16 * MiB
    client.retire_workers([address(client, 0)])
    assert len(db.report(client).to_dict()) == 1
    assert all(client.gather([run(client, matches, r, i, 4) for i, r in enumerate(results)]))
