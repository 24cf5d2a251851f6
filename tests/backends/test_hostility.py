"""Each mistake that a GPU punishes gives wrong data on the simulated backend too."""

import numpy as np
import pytest

import dask_devbuf as db
from dask_devbuf._backends.hostmem import host_bytes
from dask_devbuf._backends.simulated.backend import POISON, SimulatedBackend
from dask_devbuf._backends.simulated.engine import QUEUE_DEPTH, engine
from dask_devbuf._device.block import Block

pytestmark = pytest.mark.parametrize("backend", ["simulated"], indirect=True)


def outcomes(scenario):
    """Whether *scenario* gave the right data, for each of several seeds."""
    found = []
    for seed in range(20):
        engine.synchronize()
        engine.seed(seed)
        found.append(bool(scenario()))
    return found


def mostly_wrong(scenario):
    found = outcomes(scenario)
    return found.count(False) > len(found) / 2


def test_removing_an_event_wait_gives_wrong_data(scheduler, monkeypatch):
    def write_then_read():
        source, target = (db.DeviceBuffer(8, "i8", scheduler=scheduler) for _ in range(2))
        scheduler.submit(lambda: source.array().fill(7), writes=[source], queue=0)
        scheduler.submit(
            lambda: np.copyto(target.array(), source.array()),
            reads=[source],
            writes=[target],
            queue=1,
        ).wait()
        return (target.to_host() == 7).all()

    assert all(outcomes(write_then_read))
    monkeypatch.setattr(SimulatedBackend, "order", lambda *args: None)
    assert mostly_wrong(write_then_read)


def test_reusing_a_block_early_gives_wrong_data(scheduler, monkeypatch):
    def free_while_read():
        source = db.DeviceBuffer.from_host(np.full(8, 7), scheduler=scheduler)
        target = db.DeviceBuffer(8, "i8", scheduler=scheduler)
        scheduler.submit(
            lambda: np.copyto(target.array(), source.array()), reads=[source], writes=[target]
        )
        source.close()
        db.DeviceBuffer.from_host(np.zeros(8, "i8"), scheduler=scheduler)
        return (target.to_host() == 7).all()

    def reblock_unfenced(block):
        if block.home is not None:
            block.home.append((block.ptr, block.size, [], block.account))

    assert all(outcomes(free_while_read))
    monkeypatch.setattr(Block, "__del__", reblock_unfenced)
    assert mostly_wrong(free_while_read)


def test_a_download_is_not_there_until_it_is_waited_for(device):
    source, target = device.upload(np.full(64, 7, "u1")), device.pinned(64)
    stream = device.backend.new_stream()
    device.backend.copy(target.ctypes.data, device.backend.locate(source)[0], 64, stream)
    assert not target.any()
    device.finish(stream)
    assert (target == 7).all()


def test_changing_the_source_of_a_pending_upload_changes_what_arrives(device):
    source, block = device.pinned(64, 7), device.allocate(64)
    device.backend.copy(block.ptr, source.ctypes.data, 64, device.backend.new_stream())
    source[...] = 9
    assert (device.read(block.ptr, 64) == 9).all()


def test_fresh_memory_reads_as_nan(device):
    assert np.isnan(device.read(device.allocate(64).ptr, 64).view("f8")).all()


def test_a_recycled_block_does_not_keep_its_contents(scheduler):
    with db.DeviceBuffer.from_host(np.zeros(64, "u1"), scheduler=scheduler) as first:
        ptr = first.ptr
    second = db.DeviceBuffer(64, scheduler=scheduler)
    assert second.ptr == ptr
    assert (second.to_host() == POISON).all()


@pytest.mark.parametrize("on_default", [False, True])
def test_freeing_a_block_poisons_pending_reads_but_for_the_default_streams(device, on_default):
    backend, target = device.backend, device.pinned(256)
    stream = backend.current_stream() if on_default else backend.new_stream()
    ptr = backend.allocate(256)
    host_bytes(ptr, 256, None)[...] = 7
    backend.copy(target.ctypes.data, ptr, 256, stream)
    backend.free(ptr, 256)
    device.finish(stream)
    assert (target == (7 if on_default else POISON)).all()


def test_the_order_of_unordered_work_depends_on_the_seed_alone(backend):
    def order(seed):
        engine.synchronize()
        engine.seed(seed)
        ran = []
        for name in "abc":
            stream = engine.new_stream()
            for step in range(4):
                engine.enqueue(stream, lambda entry=(name, step): ran.append(entry))
        engine.synchronize()
        assert all([s for n, s in ran if n == name] == [0, 1, 2, 3] for name in "abc")
        return tuple(ran)

    assert order(1) == order(1)
    assert len(set(map(order, range(5)))) == 5


def test_failed_work_raises_where_its_stream_is_waited_for(device):
    stream = device.backend.new_stream()
    engine.enqueue(stream, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        device.finish(stream)


def test_work_that_nobody_waits_for_does_not_pile_up(backend):
    stream = engine.new_stream()
    for _ in range(3 * QUEUE_DEPTH):
        engine.enqueue(stream, None)
    assert len(stream.work) < QUEUE_DEPTH


@pytest.mark.parametrize("default_writes", [True, False])
def test_a_non_blocking_stream_needs_a_marker_to_follow_or_lead_the_default(
    backend, default_writes
):
    def write_then_read(blocking, marked):
        streams = engine.default, engine.new_stream(blocking=blocking)
        writer, reader = streams if default_writes else reversed(streams)
        ran = []
        written = engine.enqueue(writer, lambda: ran.append("write"))
        after = [written] if marked else []
        engine.wait(engine.enqueue(reader, lambda: ran.append("read"), *after))
        engine.synchronize_device()
        return ran == ["write", "read"]

    assert all(outcomes(lambda: write_then_read(blocking=True, marked=False)))
    assert all(outcomes(lambda: write_then_read(blocking=False, marked=True)))
    assert mostly_wrong(lambda: write_then_read(blocking=False, marked=False))


def test_waiting_for_the_device_finishes_every_stream_and_raises_its_failure(backend):
    failing, other = engine.new_stream(blocking=False), engine.new_stream(blocking=False)
    ends = [engine.enqueue(failing, lambda: 1 / 0), engine.enqueue(other, None)]
    with pytest.raises(ZeroDivisionError):
        engine.synchronize_device()
    assert all(end.passed for end in ends)
