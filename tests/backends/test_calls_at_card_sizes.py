"""How many launches, copies and waits each operation takes, at a card's sizes.

These run in the stand-in's counting mode, where work is logged and not done.
"""

import os
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
from distributed import wait

import dask_devbuf as db
import dask_devbuf.array as dba
from benchmarks.arrays import chain, five_point
from benchmarks.inputs import uniform
from dask_devbuf._worker.timing import chunk_advice
from tests.backends import stand_in
from tests.backends.stand_in import calls
from tests.clusters import on_clusters
from tests.probes import run, status
from tests.support import MiB

COUNTING = os.environ.get(stand_in.COUNTING_VARIABLE) == "1"
GiB = 2**30
UP, DOWN = "pinned to device", "device to pinned"
AFTER_USERS_TASK = "the device, after a task that holds a user's code"
#: Chunks of 512 MiB.
SIDE = 8192
LIMITS = {"pool_limit": "30 GiB", "staging_limit": "4 GiB"}
OPTIONS = {"memory_limit": "64 GiB", **LIMITS}
DIRECT = {"backend": "cuda", "protocol": "ucx"}

pytestmark = [
    pytest.mark.skipif(not COUNTING, reason="make test-stand-in runs these in counting mode"),
    on_clusters("cuda", n_workers=1, **OPTIONS),
]


@pytest.fixture(autouse=True)
def fresh_plugin(client):
    client.register_plugin(db.DevbufPlugin(backend="cuda", **LIMITS))


def kind_of(call):
    if call.name == "launch":
        return "our kernel" if call.kernel == "devbuf_kernel" else "CuPy's kernel"
    if call.name == "copy":
        return f"{call.source} to {call.target}" if call.nbytes > MiB else "small copy"
    # RMM's own stream is waited for when the cache has no block. Nothing is ever queued on it.
    if call.name == "stream_sync" and call.caller.endswith("_take_fresh"):
        return None
    if call.name == "device_sync" and call.caller.endswith("run_task"):
        return AFTER_USERS_TASK
    return "wait" if call.name in ("stream_sync", "event_sync") else call.name


@contextmanager
def counting(client):
    """Counts the workers' calls by kind. None may hold up an event loop."""
    counts = Counter()
    client.run(calls.take)
    yield counts
    made = [call for each in client.run(calls.take).values() for call in each]
    assert [call for call in made if call.on_loop and call.blocking] == []
    counts.update(filter(None, map(kind_of, made)))


def finish(x):
    wait(x := x.persist())
    return x


@pytest.fixture
def x(client):
    return finish(uniform((4 * SIDE,) * 2, SIDE, 0, "cuda"))


#: What each takes for sixteen chunks. A task waits once, at its end. CuPy's kernels are for the
#: partial results of reductions, and the small copies upload the tables of packs.
WORK = {
    "chain": (chain, {"our kernel": 16, "wait": 16}),
    "transposed": (lambda x: x + x.T, {"our kernel": 16, "wait": 16}),
    "sum": (lambda x: chain(x).sum(), {"our kernel": 32, "CuPy's kernel": 35, "wait": 21}),
    "std": (
        lambda x: x.std(),
        {"our kernel": 32, "CuPy's kernel": 194, "wait": 23, "small copy": 1},
    ),
    "elementwise": (
        lambda x: dba.elementwise(chain, x, reduce="sum"),
        {"our kernel": 32, "CuPy's kernel": 27, "wait": 4},
    ),
    "stencil": (
        lambda x: dba.stencil(five_point, x, 1, steps=10),
        {"our kernel": 608, "wait": 32, "small copy": 48, "pin": 1},
    ),
    "rechunk": (
        lambda x: dba.rechunk(x, (-1, SIDE // 4)),
        {"our kernel": 16, "wait": 16, "small copy": 16, "pin": 1},
    ),
}


@pytest.mark.parametrize("name", WORK)
def test_an_operation_on_sixteen_chunks(client, x, name):
    work, expected = WORK[name]
    with counting(client) as counts:
        finish(work(x))
    assert counts == expected


def chunk(nbytes=128 * MiB):
    import cupy

    return cupy.empty(nbytes, "u1")


def mixed_sizes(count):
    return [int(size) for size in np.random.default_rng(0).uniform(96 * MiB, 160 * MiB, count)]


def test_pageable_memory_goes_through_pinned_slots_of_8_mib(client):
    def there_and_back():
        db.DeviceBuffer.from_host(np.empty(128 * MiB, "u1")).to_host()

    run(client, there_and_back).result()
    with counting(client) as counts:
        run(client, there_and_back).result()
    assert counts.pop("wait") <= 33
    assert counts == {UP: 16, DOWN: 16, AFTER_USERS_TASK: 1}


def take_the_pool():
    chunk(30 * GiB)


def test_chunks_of_mixed_sizes_spill_into_a_few_slabs_with_one_copy_each_way(client):
    wait(chunks := [run(client, chunk, nbytes) for nbytes in mixed_sizes(16)])
    with counting(client) as counts:
        run(client, take_the_pool).result()
        for each in chunks:
            run(client, len, each).result()
    assert counts == {DOWN: 16, UP: 16, "pin": 4, "wait": 65, AFTER_USERS_TASK: 1}


def test_what_pinned_memory_cannot_keep_spills_through_its_slots(client):
    wait(chunks := [run(client, chunk, GiB) for _ in range(4)])
    with counting(client) as counts:
        run(client, take_the_pool).result()
    assert counts == {DOWN: 3 + 128, "pin": 1, "wait": 132, AFTER_USERS_TASK: 1}
    assert status(client)["spill"]["to_host"] == len(chunks) * GiB


two_workers = on_clusters("cuda", DIRECT, CUDA_VISIBLE_DEVICES="0", **OPTIONS)
MOVES = {"tcp": {DOWN: 8, UP: 8}, "ucx": {"send": 8, "receive": 8}}


@two_workers
def test_transfers_of_mixed_sizes_pin_nothing_new_and_never_stop_the_device(client):
    def transfer(nbytes):
        run(client, len, run(client, chunk, nbytes, on=0), on=1).result()

    transfer(160 * MiB)
    with counting(client) as counts:
        for nbytes in mixed_sizes(8):
            transfer(nbytes)
    assert counts.pop(AFTER_USERS_TASK) == 8
    assert counts == MOVES[client.protocol] | {"wait": {"tcp": 40, "ucx": 24}[client.protocol]}


@two_workers
def test_a_rechunk_moves_each_pack_whole_and_assembles_with_one_kernel(client):
    x = finish(uniform((SIDE,) * 2, (SIDE // 8, -1), 0, "cuda"))
    with counting(client) as counts:
        finish(dba.rechunk(x, (-1, SIDE // 8)))
    assert counts.pop("wait") <= 48 and counts.pop("small copy") <= 24 and counts.pop("pin", 0) <= 6
    assert counts == MOVES[client.protocol] | {"our kernel": 16}


def be_patient():
    """However busy this machine is, its tasks are to count as quick."""
    chunk_advice.QUICK_SECONDS = 60


def test_dasks_default_chunks_get_the_advice(client):
    client.run(be_patient)
    finish(chain(finish(uniform((8 * SIDE, 4 * SIDE), "auto", 0, "cuda"))).sum())
    advice = status(client)["chunk_advice"]
    assert (round(advice["chunk_bytes"] / MiB), advice["advised_bytes"]) == (128, GiB)
    assert '{"array.chunk-size": "1024 MiB"}' in str(db.report(client))
