"""What every backend promises."""

import gc
import inspect
import mmap
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest

from dask_devbuf._backends.cuda_rules import assign
from dask_devbuf._backends.discovery import backend_of, create_backend
from dask_devbuf._backends.hostmem import BYTE
from dask_devbuf._backends.protocol import Backend
from dask_devbuf._kernels.folds import fold
from dask_devbuf._kernels.launch import Runner
from dask_devbuf._kernels.tracer import Trace
from tests.backends.helpers import Block
from tests.support import MiB, eventually, on_host

F8 = np.dtype("f8")


def test_it_has_every_member_of_the_protocol(device):
    for name in Backend.__annotations__:
        assert hasattr(device.backend, name)
    for name, method in vars(Backend).items():
        if not name.startswith("_"):
            found = inspect.signature(getattr(type(device.backend), name))
            assert list(found.parameters) == list(inspect.signature(method).parameters), name


def test_it_describes_itself(device, backend):
    on_gpu = backend == "cuda"
    assert (device.backend.name, device.backend.unified) == (backend, backend == "host")
    assert device.backend.describe()
    assert bool(device.backend.identity()) == on_gpu
    capacity = device.backend.capacity()
    assert 0 < capacity[0] <= capacity[1] if on_gpu else capacity is None
    assert device.backend.foreign_bytes() == 0


def test_a_device_that_is_not_there_is_refused(backend):
    with pytest.raises(ValueError, match="device_id=99"):
        create_backend(backend, 99)


def test_blocks_are_aligned_and_apart(device):
    sizes = [256, 512, 4096, MiB, 256, 5 * MiB]
    blocks = sorted((device.allocate(size).ptr, size) for size in sizes)
    assert all(ptr % 256 == 0 for ptr, _ in blocks)
    assert all(a + size <= b for (a, size), (b, _) in pairwise(blocks))


def test_too_much_is_a_memory_error_and_does_no_harm(device):
    for allocate in (device.backend.allocate, device.backend.allocate_pinned):
        with pytest.raises(MemoryError):
            allocate(2**50)
    assert on_host(device.upload([1, 2])).tolist() == [1, 2]


@pytest.mark.parametrize("nbytes", [0, 1, 1000, MiB + 3])
def test_bytes_survive_copies_between_all_kinds_of_memory(device, nbytes):
    sent = np.random.default_rng(0).integers(0, 256, nbytes, dtype=BYTE)
    received, stream = np.zeros_like(sent), device.backend.new_stream()
    first, second = (device.allocate(nbytes + 1).ptr for _ in range(2))
    pinned = device.pinned(nbytes + 1).ctypes.data
    stops = [sent.ctypes.data, first, second, pinned, first + 1, received.ctypes.data]
    for source, target in pairwise(stops):
        device.backend.copy(target, source, nbytes, stream)
    device.finish(stream)
    assert np.array_equal(received, sent)


@pytest.mark.parametrize("width, height", [(0, 3), (3, 0), (5, 1), (1, 7), (24, 5), (1001, 33)])
@pytest.mark.parametrize("gaps", [(0, 0), (0, 3), (3, 0), (8, 300)])
def test_rows_survive_copies_between_all_kinds_of_memory(device, width, height, gaps):
    pitches = [width + gap for gap in gaps * 3]
    nbytes = max(pitches) * height + 1
    sent = np.random.default_rng(0).integers(1, 256, nbytes, dtype=BYTE)
    received, stream = np.zeros_like(sent), device.backend.new_stream()
    first, second, third = (device.allocate(nbytes).ptr for _ in range(3))
    pinned = device.pinned(nbytes).ctypes.data
    stops = [sent.ctypes.data, first, second + 1, pinned, third, received.ctypes.data]
    for source, target in pairwise(zip(stops, pitches, strict=True)):
        device.backend.copy_rows(*target, *source, width, height, stream)
    device.finish(stream)
    expected = np.zeros_like(sent)
    for row in range(height):
        expected[row * pitches[-1] :][:width] = sent[row * pitches[0] :][:width]
    assert np.array_equal(received, expected)


@pytest.mark.parametrize("pitch", [2**31 - 1, 2**31])
def test_rows_can_be_any_distance_apart(device, pitch):
    # Only the pages that hold the rows are ever touched.
    far = np.frombuffer(mmap.mmap(-1, pitch + 16, flags=mmap.MAP_PRIVATE), BYTE)
    far[:4], far[pitch : pitch + 4] = 1, 2
    block, stream = device.allocate(8), device.backend.new_stream()
    device.backend.copy_rows(block.ptr, 4, far.ctypes.data, pitch, 4, 2, stream)
    device.backend.copy_rows(far.ctypes.data + 8, pitch, block.ptr, 4, 4, 2, stream)
    device.finish(stream)
    assert far[4:16].tolist() == [0] * 4 + [1] * 4 + [0] * 4
    assert far[pitch + 4 :].tolist() == [0] * 4 + [2] * 4 + [0] * 4


def test_rows_are_copied_in_order_with_their_stream(device):
    backend, block, stream = device.backend, device.allocate(64), device.backend.new_stream()
    source, target = device.pinned(64, 7), device.pinned(32)
    backend.copy(block.ptr, source.ctypes.data, 64, stream)
    backend.copy_rows(target.ctypes.data, 8, block.ptr, 16, 8, 4, stream)
    device.finish(stream)
    assert (target == 7).all()


def test_a_marker_orders_one_stream_after_another(device):
    backend, block = device.backend, device.allocate(MiB)
    writer, reader = backend.new_stream(), backend.new_stream()
    source, target = device.pinned(MiB), device.pinned(MiB)
    for turn in range(1, 21):
        source[...] = turn
        backend.copy(block.ptr, source.ctypes.data, MiB, writer)
        backend.order(reader, backend.record(writer))
        backend.copy(target.ctypes.data, block.ptr, MiB, reader)
        device.finish(reader)
        assert (target == turn).all()


@pytest.mark.parametrize("default_writes", [True, False])
def test_the_default_stream_is_ordered_against_others_with_no_marker(device, default_writes):
    backend, block = device.backend, device.allocate(MiB)
    streams = backend.current_stream(), backend.new_stream()
    writer, reader = streams if default_writes else reversed(streams)
    source, target = device.pinned(MiB), device.pinned(MiB)
    for turn in range(1, 21):
        source[...] = turn
        backend.copy(block.ptr, source.ctypes.data, MiB, writer)
        backend.copy(target.ctypes.data, block.ptr, MiB, reader)
        device.finish(reader)
        assert (target == turn).all()


def test_polling_alone_sees_a_marker_pass_after_its_work(device):
    backend, stream = device.backend, device.backend.new_stream()
    source, target = device.upload(np.full(MiB, 7, BYTE)), device.pinned(MiB)
    backend.copy(target.ctypes.data, backend.locate(source)[0], MiB, stream)
    marker = backend.record(stream)
    assert eventually(lambda: backend.passed(marker))
    assert (target == 7).all()


def test_activation_nests_and_holds_for_one_thread_only(device):
    backend = device.backend
    outer, inner = backend.new_stream(), backend.new_stream()
    assert len({0, outer.ptr, inner.ptr}) == 3
    with backend.activate(outer), ThreadPoolExecutor(1) as other:
        with pytest.raises(KeyError), backend.activate(inner):
            assert backend.unified or backend.current_stream().ptr == inner.ptr
            raise KeyError
        assert backend.unified or backend.current_stream().ptr == outer.ptr
        assert other.submit(backend.current_stream).result().ptr == 0
    assert backend.current_stream().ptr == 0


@pytest.mark.parametrize(
    "shape, strides", [((), None), ((6,), None), ((2, 3), None), ((2, 3), (8, 16)), ((0, 3), None)]
)
def test_a_view_shows_the_memory_in_the_layout_asked_for(device, backend, shape, strides):
    values = np.arange(6.0)
    ptr, owner = device.backend.locate(device.upload(values))
    view = device.backend.view(ptr, owner, shape, F8, strides)
    assert type(view) is device.backend.array_type
    assert backend_of(view) == (None if backend == "host" else backend)
    assert np.array_equal(on_host(view), np.ndarray(shape, F8, values, strides=strides))


@pytest.mark.parametrize("dtype", [BYTE, F8], ids=str)
@pytest.mark.parametrize(
    "shape, steps, reach",
    [
        ((), (), 1),
        ((5,), (0,), 1),
        ((5,), (3,), 13),
        ((4, 3), (0, 1), 3),
        ((4, 3), (1, 0), 4),
        ((4, 3), (1, 1), 6),
        ((4, 3), (7, 2), 26),
        ((1, 3), (1000, 1), 3),
    ],
)
def test_a_view_claims_just_the_memory_that_its_strides_reach(
    device, backend, dtype, shape, steps, reach
):
    values = np.arange(reach, dtype=dtype)
    strides = tuple(step * dtype.itemsize for step in steps)
    ptr, owner = device.backend.locate(device.upload(values))
    view = device.backend.view(ptr, owner, shape, dtype, strides)
    assert (view.shape, view.strides) == (shape, strides)
    assert device.backend.locate(view) == (ptr, owner)
    assert np.array_equal(on_host(view), np.ndarray(shape, dtype, values, strides=strides))
    if backend == "cuda":
        assert view.data.mem.size == values.nbytes
    else:
        assert (view if backend == "host" else view._data).base.nbytes == values.nbytes


def test_views_of_views_keep_the_owner_and_no_cycle_does(device):
    owner = Block(device.allocate(64).ptr)
    alive = weakref.ref(owner)
    gc.disable()
    try:
        view = device.backend.view(owner.ptr, owner, (2, 4), F8, None).T[1:][::-1]
        assert device.backend.locate(view) == (owner.ptr + 24, owner)
        del owner
        assert alive() is not None
        del view
        assert alive() is None
    finally:
        gc.enable()


def test_a_frame_comes_back_as_the_same_memory(device):
    array = device.upload(np.arange(100, dtype=BYTE))
    frame = device.backend.export_frame(array)
    back = device.backend.import_frame(frame)
    assert frame.nbytes == back.nbytes == 100
    assert device.backend.locate(back)[0] == device.backend.locate(array)[0]


def test_host_bytes_are_a_device_frame_only_where_memory_is_unified(device):
    found = device.backend.import_frame(memoryview(b"abc"))
    assert (found is not None) == device.backend.unified


@pytest.mark.parametrize("dtype", ["f8", "M8[s]", "S3", "U2", "g", "i4,f8"])
def test_strided_views_of_any_plain_dtype_can_be_assigned(device, dtype):
    values = np.arange(6 * np.dtype(dtype).itemsize, dtype=BYTE).view(dtype)
    target = device.upload(np.zeros(3, dtype))
    assign(target, device.upload(values)[::2])
    found = device.read(device.backend.locate(target)[0], target.nbytes)
    assert found.tobytes() == values[::2].tobytes()


def test_a_kernel_runs_on_the_current_stream(device):
    values = np.arange(12.0).reshape(3, 4)
    stream, out = device.backend.new_stream(), device.upload(np.zeros((1, 4)))
    kernels, target = device.backend.kernels, device.pinned(32)
    value = Trace(kernels, kernels.library).read(device.upload(values)) * 2 + 1
    runner = Runner(kernels, lambda shape, dtype: device.upload(np.empty(shape, dtype)))
    with device.backend.activate(stream):
        runner.reduce([fold("sum", value.element, F8)], values.shape, (0,), [out])
    device.backend.copy(target.ctypes.data, device.backend.locate(out)[0], 32, stream)
    device.finish(stream)
    assert np.array_equal(target.view(F8), (values * 2 + 1).sum(0))


def test_blocks_outlive_the_budget_that_they_came_from(device):
    device.backend.install(16 * MiB)
    try:
        array = device.upload([1, 2, 3])
    finally:
        device.backend.uninstall()
    device.backend.trim_host()
    assert on_host(array).tolist() == [1, 2, 3]


def test_threads_with_streams_of_their_own_do_not_disturb_each_other(device):
    backend = device.backend
    work = [(device.allocate(4096), device.pinned(4096, n), device.pinned(4096)) for n in range(4)]

    def relay(block, source, target):
        stream = backend.new_stream()
        for _ in range(50):
            backend.copy(block.ptr, source.ctypes.data, 4096, stream)
            backend.copy(target.ctypes.data, block.ptr, 4096, stream)
        device.finish(stream)
        return set(target.tolist())

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(relay, *zip(*work, strict=True))) == [{0}, {1}, {2}, {3}]
