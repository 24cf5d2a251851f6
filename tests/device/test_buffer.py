import copy

import numpy as np
import pytest
from dask.base import tokenize
from dask.sizeof import sizeof

from dask_devbuf import DeviceBuffer
from dask_devbuf._device import copies
from dask_devbuf._device.scheduler import device_of
from tests.support import MiB, on_host


def test_a_buffer_describes_itself(scheduler, backend):
    buffer = DeviceBuffer(10, "f4", scheduler=scheduler)
    assert (buffer.size, buffer.nbytes, buffer.dtype, buffer.device_id) == (10, 40, "f4", 0)
    assert buffer.pool is scheduler.pool
    assert buffer.ptr % 256 == 0
    assert type(buffer.array()) is device_of(scheduler).backend.array_type
    assert hasattr(buffer, "__cuda_array_interface__") == (backend == "cuda")


@pytest.mark.parametrize(
    "array",
    [
        np.arange(12.0).reshape(3, 4).T,
        np.arange(10, dtype=">i4")[::-2],
        np.array([1 + 2j]),
        np.array(True),
        np.empty((0, 3)),
        np.array(["2020-01-01"], "M8[D]"),
        np.array([(1, 2.0)], [("a", "i2"), ("b", "f8")]),
    ],
    ids=lambda array: str(array.dtype),
)
def test_host_data_comes_back_in_c_order(scheduler, array):
    back = DeviceBuffer.from_host(array, scheduler=scheduler).to_host()
    assert back.dtype == array.dtype.newbyteorder("=")
    np.testing.assert_array_equal(back, array.ravel())


@pytest.mark.parametrize("pinned", [0, 32 * MiB])
def test_large_copies_work_with_and_without_pinned_memory(scheduler, pinned, monkeypatch):
    monkeypatch.setattr(copies, "SLOT_BYTES", 2**17)
    device_of(scheduler).staging.reset(pinned)
    data = np.random.default_rng(0).integers(0, 255, MiB + 13, dtype="u1")
    np.testing.assert_array_equal(DeviceBuffer.from_host(data, scheduler=scheduler).to_host(), data)
    assert device_of(scheduler).staging.stats().in_use == 0


def test_views_outlive_close_and_keep_the_block(scheduler):
    with DeviceBuffer.from_host(np.arange(100), scheduler=scheduler) as buffer:
        tail = buffer.array()[50:][::2]
    buffer.close()
    for use in (buffer.array, buffer.to_host, lambda: buffer.ptr):
        with pytest.raises(ValueError, match="closed"):
            use()
    DeviceBuffer.from_host(np.zeros(100, int), scheduler=scheduler)
    np.testing.assert_array_equal(on_host(tail), np.arange(50, 100, 2))
    del tail
    assert scheduler.pool.stats().in_use == 0


def test_bad_arguments_are_refused(scheduler):
    for dtype in (object, [("a", "O")], "T"):
        with pytest.raises(TypeError, match="not plain data"):
            DeviceBuffer(1, dtype, scheduler=scheduler)
    with pytest.raises(ValueError, match="size must not be negative"):
        DeviceBuffer(-1, scheduler=scheduler)
    with pytest.raises(TypeError, match="size must be an integer"):
        DeviceBuffer(1.5, scheduler=scheduler)
    with pytest.raises(TypeError, match="mask"):
        DeviceBuffer.from_host(np.ma.masked_all(2), scheduler=scheduler)
    with pytest.raises(TypeError, match="sole owner"):
        copy.copy(DeviceBuffer(1, scheduler=scheduler))


def test_sizeof_and_tokenize_copy_nothing(scheduler, backend, monkeypatch):
    one, other = (DeviceBuffer(MiB, scheduler=scheduler) for _ in range(2))
    monkeypatch.setattr(device_of(scheduler).backend, "copy", None)
    assert sizeof(one) == MiB
    before = tokenize(one)
    assert before == tokenize(one) != tokenize(other)
    view = one.array()
    assert sizeof(view) == MiB
    assert len({before, tokenize(one), tokenize(one)}) == 3
    # NumPy's and CuPy's arrays keep Dask's own tokens, which read the contents.
    assert backend != "simulated" or tokenize(view) != tokenize(other.array())
    assert scheduler.pool.stats().requests == 2


def test_a_token_follows_writes_through_a_view_that_has_since_died(scheduler):
    buffer = DeviceBuffer(4, "i8", scheduler=scheduler)
    view = buffer.array()
    view[:] = 1
    first = tokenize(buffer)
    view[:] = 2
    del view
    assert first != tokenize(buffer) == tokenize(buffer)
