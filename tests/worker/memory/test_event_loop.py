"""The event loop does no slow work for the plugin, and waits for no lock that user code holds."""

import asyncio
import subprocess
import sys

import numpy as np
import pytest
from distributed import Event, wait

import dask_devbuf as db
from dask_devbuf._comm.parcel import MOST_SMALL_FRAMES, Parcel
from dask_devbuf._device.device import Device
from dask_devbuf._worker.memory.spiller import Spiller
from dask_devbuf._worker.transfer.send import Reply
from tests.backends import stand_in
from tests.backends.stand_in import calls
from tests.clusters import cluster_client, on_clusters
from tests.probes import ask, fill, on_agent, on_device, run
from tests.support import MiB, need
from tests.tasks import make, take

pytestmark = on_clusters("host", "simulated", threads_per_worker=2, pool_limit="64 MiB")

GiB = 2**30


def watch(owner, name):
    """From now on, note for each call of a method whether it is made on an event loop."""
    method = vars(owner)[name]
    if not hasattr(method, "on_loop"):
        original = method

        def method(*args, **kwargs):
            method.on_loop.append(asyncio._get_running_loop() is not None)
            return original(*args, **kwargs)

        setattr(owner, name, method)
    method.on_loop = []


def watched(client, owner, name):
    found = client.run(lambda: vars(owner)[name].on_loop)
    return [on_loop for each in found.values() for on_loop in each]


def test_a_buffer_is_gathered_while_a_submit_reads_it_and_the_submit_can_then_spill(client):
    def task(buffer, inside, go):
        def work():
            inside.set()
            assert go.wait(60)
            take(32)

        return db.get_device_scheduler().submit(work, reads=[buffer]) is not None

    wait(old := [run(client, make, seed, 8, on=0) for seed in range(5)])
    buffer = run(client, lambda: db.DeviceBuffer.from_host(np.arange(8)), on=0)
    future = run(client, task, buffer, inside := Event(), go := Event(), on=0)
    assert inside.wait(60)
    assert buffer.result(timeout=60).to_host().tolist() == list(range(8))
    go.set()
    assert future.result(timeout=60)
    assert {each.key for each in old} - on_device(client)


def test_a_gather_waits_off_the_loop_for_a_submit_that_writes(client):
    def task(buffer, inside, go):
        def work():
            inside.set()
            assert go.wait(60)
            buffer.array().fill(7)

        db.get_device_scheduler().submit(work, writes=[buffer])

    buffer = run(client, lambda: db.DeviceBuffer.from_host(np.arange(8)), on=0)
    writer = run(client, task, buffer, inside := Event(), go := Event(), on=0)
    assert inside.wait(60)
    reader = run(client, lambda buffer: buffer.to_host().tolist(), buffer, on=1)
    while not ask(client, lambda dask_worker: dask_worker.transfer_outgoing_count):
        assert not reader.done()
    go.set()
    wait(writer)
    assert reader.result(timeout=60) == [7] * 8


def test_a_spill_looks_at_no_other_stored_result(client):
    kept = client.scatter([np.arange(3) + i for i in range(2000)], workers=[0], hash=False)
    wait(futures := [run(client, make, seed, 8, on=0) for seed in range(4)])
    client.run(watch, Spiller, "_frees")
    assert run(client, take, 64, on=0).result() == 64 * MiB
    assert watched(client, Spiller, "_frees") == [False] * len(futures)
    assert ask(client, lambda dask_worker: len(dask_worker.data)) >= len(kept)


def tiny_buffers(count):
    return [db.DeviceBuffer.from_host(np.full(2, i)) for i in range(count)]


def check_tiny(buffers):
    return all(buffer.to_host().tolist() == [i, i] for i, buffer in enumerate(buffers))


def test_a_result_of_very_many_buffers_moves_in_a_few_frames_and_off_the_loop(client):
    def count_frames(agent, key):
        return len(Parcel.pack(agent.store[key], agent.device).frames)

    source = run(client, tiny_buffers, count := 20 * MOST_SMALL_FRAMES, on=0)
    assert run(client, len, source, on=0).result() == count
    assert on_agent(client, count_frames, source.key) <= 1
    for owner, name in (Parcel, "unpack"), (Device, "download"):
        client.run(watch, owner, name)
    assert run(client, check_tiny, source, on=1).result()
    assert check_tiny(source.result())
    assert watched(client, Parcel, "unpack") == [False]
    assert True not in watched(client, Device, "download")


def test_a_value_with_much_beside_its_array_is_packed_off_the_loop(client):
    source = run(client, lambda: {"array": make(1), "text": "x" * 8 * MiB}, on=0)
    wait(source)
    client.run(watch, Reply, "_pack")
    assert run(client, lambda value: len(value["text"]), source, on=1).result() == 8 * MiB
    assert watched(client, Reply, "_pack") == [False]


def chunk(nbytes, step):
    import cupy

    return cupy.ones((nbytes // MiB * step, MiB), "u1")[::step]


def spill_send_and_gather(protocol):
    """Runs on the stand-in, which counts what a card would be asked to do."""
    options = {"CUDA_VISIBLE_DEVICES": "0", "pool_limit": "1 GiB", "memory_limit": "32 GiB"}
    with cluster_client("cuda", protocol=protocol, staging_limit="512 MiB", **options) as client:
        sender, receiver = client.nthreads()
        client.run(calls.take)
        futures = fill(client, 5, 128 * MiB, lambda seed, nbytes: chunk(nbytes, 1 + seed % 2))
        futures += [run(client, chunk, 128 * MiB, 1 + i % 2, on=sender) for i in range(8)]
        wait(futures)
        for future in futures[-1], futures[-2], futures[5]:
            assert run(client, len, future, on=receiver).result() == 128
            assert run(client, len, future, on=sender).result() == 128
        assert len(futures[-1].result()) == len(futures[6].result()) == 128
        (scattered,) = client.scatter([chunk(128 * MiB, 1)], workers=[receiver], hash=False)
        assert run(client, len, scattered).result() == 128
        made = [call for each in client.run(calls.take).values() for call in each]
    assert sum(call.nbytes for call in made if call.name == "copy") > GiB
    slow = [call for call in made if call.on_loop and (call.blocking or call.name == "copy")]
    assert not slow, slow


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["tcp", pytest.param("ucx", marks=pytest.mark.ucx)])
def test_at_a_cards_sizes_no_copy_and_no_wait_for_the_device_is_on_the_loop(protocol):
    need("rapids", stand_in.problem())
    script = f"import {__name__} as test; test.spill_send_and_gather({protocol!r})"
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            stand_in.__name__,
            "--counting",
            "--device-size=80GiB",
            "-c",
            script,
        ],
        cwd=stand_in.HERE.parents[2],
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stdout + done.stderr
