import numpy as np
import pytest

from dask_devbuf import CommunicationBuffer, DeviceBuffer
from dask_devbuf._backends.hostmem import host_bytes
from dask_devbuf._comm.buffer import pack_arrays, packed_array
from dask_devbuf._device.scheduler import device_of
from tests.support import MiB, on_host

DATA = np.arange(2**17, dtype="f8")


@pytest.fixture(params=[True, False], ids=["direct", "staged"])
def direct(request, scheduler):
    device_of(scheduler).direct = request.param
    return request.param


def held(scheduler):
    return scheduler.pool.stats().in_use, device_of(scheduler).staging.stats().in_use


def test_the_variant_decides_which_memory_is_held(scheduler, direct):
    buffer = CommunicationBuffer(MiB, scheduler=scheduler)
    assert buffer.nbytes == MiB
    assert held(scheduler) == ((MiB, 0) if direct else (0, MiB))


def test_adopt_and_hand_over_consume_their_source(scheduler, direct):
    source = DeviceBuffer.from_host(DATA, scheduler=scheduler)
    ptr = source.ptr
    buffer = CommunicationBuffer.adopt(source)
    assert (buffer.ptr == ptr) == direct
    assert held(scheduler) == ((MiB, 0) if direct else (0, MiB))
    back = buffer.into_device_buffer()
    assert held(scheduler) == (MiB, 0)
    assert not direct or scheduler.pool.stats().requests == 1
    np.testing.assert_array_equal(back.to_host(), DATA)
    for use in (source.array, buffer.duplicate, buffer.copy_back, buffer.into_device_buffer):
        with pytest.raises(ValueError, match="consumed"):
            use()


def test_a_live_view_blocks_adoption_and_nothing_is_lost(scheduler, direct):
    source = DeviceBuffer.from_host(DATA, scheduler=scheduler)
    view = source.array()[5:]
    with pytest.raises(BufferError, match="views of it live"):
        CommunicationBuffer.adopt(source)
    del view
    np.testing.assert_array_equal(CommunicationBuffer.adopt(source).copy_back().to_host(), DATA)


def test_copies_are_deep(scheduler, direct):
    buffer = CommunicationBuffer.adopt(DeviceBuffer.from_host(DATA, scheduler=scheduler))
    twin, back = buffer.duplicate(), buffer.copy_back()
    assert len({buffer.ptr, twin.ptr, back.ptr}) == 3
    buffer.into_device_buffer().array()[...] = 0
    np.testing.assert_array_equal(twin.copy_back().to_host(), DATA)
    np.testing.assert_array_equal(back.to_host(), DATA)


def test_ptr_waits_for_pending_work(scheduler, direct, backend):
    source = DeviceBuffer(64, scheduler=scheduler)
    event = scheduler.submit(lambda: source.array().fill(9), writes=[source])
    buffer = CommunicationBuffer.adopt(source)
    ptr = buffer.ptr
    if backend != "cuda" or not direct:
        assert (host_bytes(ptr, 64, buffer) == 9).all()
    assert event.done


def test_without_pinned_memory_staging_uses_pageable(scheduler):
    device_of(scheduler).direct = False
    device_of(scheduler).staging.reset(0)
    buffer = CommunicationBuffer.adopt(DeviceBuffer.from_host(DATA, scheduler=scheduler))
    assert held(scheduler) == (0, 0)
    np.testing.assert_array_equal(buffer.into_device_buffer().to_host(), DATA)


def test_an_empty_buffer_makes_the_whole_trip(scheduler, direct):
    buffer = CommunicationBuffer(0, scheduler=scheduler).duplicate()
    assert CommunicationBuffer.adopt(buffer.into_device_buffer()).copy_back().to_host().size == 0


def test_packing_keeps_dtypes_and_shapes_and_aligns(scheduler, direct):
    arrays = [np.ones(3, "i1"), DATA[:12].reshape(3, 4), np.empty((0, 2), "f4"), np.array(2j)]
    on_device = [device_of(scheduler).upload(array).T for array in arrays]
    buffer = pack_arrays(on_device, device_of(scheduler)).duplicate()
    assert all(offset % 256 == 0 for offset, _ in buffer._storage.index)
    for index, array in enumerate(arrays):
        np.testing.assert_array_equal(on_host(packed_array(buffer, index)), array.T, strict=True)
    view = packed_array(buffer, 1)
    with pytest.raises(BufferError):
        buffer.into_device_buffer()
    assert view.shape == (4, 3)
