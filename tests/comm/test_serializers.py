import base64
import pickle

import dask
import numpy as np
import pytest
from distributed.protocol import deserialize, deserialize_bytes, serialize, serialize_bytelist
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import dask_devbuf as db
from dask_devbuf._comm.parcel import MOST_SMALL_FRAMES, Parcel, revive
from dask_devbuf._comm.skeleton import SMALL_BYTES
from dask_devbuf._device.scheduler import current_device, device_of
from tests.support import DEVICES, on_host

DATA = np.arange(1000.0)


def through_disk(value):
    return deserialize_bytes(b"".join(serialize_bytelist(value, on_error="raise")))


def through_ucx_families(value):
    return deserialize(*serialize(value, serializers=("cuda", "dask", "pickle"), on_error="raise"))


TRIPS = [
    through_disk,
    through_ucx_families,
    lambda value: pickle.loads(pickle.dumps(value, 2)),
    lambda value: pickle.loads(pickle.dumps(value, 5)),
]


@pytest.fixture(params=["direct", "staged"])
def route(request, backend):
    with dask.config.set({"devbuf.route": request.param}):
        yield request.param


@st.composite
def layouts(draw):
    dtype = draw(st.sampled_from(["?", "u1", "i2", "f4", "f8", "c16"]))
    shape = draw(npst.array_shapes(min_dims=0, max_dims=3, min_side=0))
    array = np.arange(np.prod(shape)).astype(dtype).reshape(shape)
    index = (*(draw(st.slices(length)) for length in shape), ...)
    order, repeat = draw(st.permutations(range(len(shape)))), draw(st.booleans())

    def view(x):
        x = x[index].transpose(order)
        return np.broadcast_to(x, (2, *x.shape)) if repeat else x

    return array, view


@given(layouts(), st.sampled_from(TRIPS))
def test_any_layout_arrives_whole(route, layout, trip):
    array, view = layout
    sent = view(current_device().upload(array))
    arrived = trip(sent)
    assert type(arrived) is type(sent)
    np.testing.assert_array_equal(on_host(arrived), view(array), strict=True)


@pytest.mark.parametrize("trip", TRIPS)
@pytest.mark.parametrize("data", [DATA, DATA[:0]], ids=["full", "empty"])
def test_buffers_arrive_whole_at_any_depth(route, trip, data):
    def buffers():
        source = db.DeviceBuffer.from_host(data)
        return source, db.CommunicationBuffer.adopt(db.DeviceBuffer.from_host(data))

    nested = trip((1, {"deep": [buffers()]}))[1]["deep"][0]
    for plain, packed in (map(trip, buffers()), nested):
        np.testing.assert_array_equal(plain.to_host(), data, strict=True)
        assert (route in repr(packed), packed.nbytes) == (True, data.nbytes)
        np.testing.assert_array_equal(packed.into_device_buffer().to_host(), data, strict=True)


def test_the_route_picks_the_family_and_direct_copies_nothing(route):
    buffer = db.DeviceBuffer.from_host(DATA)
    header, frames = serialize(buffer, serializers=("cuda", "dask"))
    assert header["serializer"] == {"direct": "cuda", "staged": "dask"}[route]
    scheduler = db.get_device_scheduler()
    if route == "direct":
        assert (
            device_of(scheduler).backend.locate(
                device_of(scheduler).backend.import_frame(frames[1])
            )[0]
            == buffer.ptr
        )
    else:
        assert device_of(scheduler).is_pinned(frames[1])


def test_a_frame_keeps_its_block_after_the_buffer_closes(route):
    with db.DeviceBuffer.from_host(DATA) as buffer:
        header, frames = serialize(buffer, serializers=("cuda", "dask"))
    others = [db.DeviceBuffer.from_host(-DATA) for _ in range(3)]
    serialize(others)
    np.testing.assert_array_equal(deserialize(header, frames).to_host(), DATA)


def test_unaligned_read_only_frames_give_writable_data(route):
    header, frames = serialize(db.DeviceBuffer.from_host(DATA))
    arrived = deserialize(header, [memoryview(b"x" + bytes(frame))[1:] for frame in frames])
    arrived.array()[0] = -1
    assert arrived.ptr % 16 == 0
    assert list(arrived.to_host()[:2]) == [-1, 1]


@pytest.mark.parametrize("backend", DEVICES, indirect=True)
def test_arrays_keep_the_stock_wire_format(backend):
    header, frames = serialize(current_device().upload(DATA.reshape(10, 100)).T)
    assert header["sub-header"] == {"shape": (100, 10), "typestr": "<f8", "strides": (8, 800)}
    assert [bytes(frame) for frame in frames] == [DATA.tobytes()]


@pytest.mark.parametrize("backend", DEVICES, indirect=True)
def test_a_strided_view_moves_to_the_host_with_no_device_allocation(scheduler):
    view = device_of(scheduler).upload(DATA.reshape(10, 100))[::-2, 3:50:7]
    requests = scheduler.pool.stats().requests
    parcel = Parcel.pack({"key": [view, view]}, device_of(scheduler)).to_host(device_of(scheduler))
    assert (scheduler.pool.stats().requests, parcel.array_bytes) == (requests, view.nbytes)
    one, other = parcel.unpack(device_of(scheduler))["key"]
    assert one is other
    np.testing.assert_array_equal(on_host(one), DATA.reshape(10, 100)[::-2, 3:50:7])


FORMAT_1 = """
gASVNgMAAAAAAAAojBhkYXNrX2RldmJ1Zi5fY29tbS5wYXJjZWyUjAZyZXZpdmWUk5QoSwFOQ3iABZVtAAAAAAAAAIwaZGFz
a19kZXZidWYuX2NvbW0uc2tlbGV0b26UjA5fZGV2aWNlX2J1ZmZlcpSTlEsAjAVudW1weZSMBWR0eXBllJOUjAJpMpSJiIeU
UpQoSwOMATyUTk5OSv////9K/////0sAdJRihpRSlC6UXZRLBoWUjAVudW1weZSMBWR0eXBllJOUjAJ1MZSJiIeUUpQoSwOM
AXyUTk5OSv////9K/////0sAdJRiToeUYXSUXZSMFm51bXB5Ll9jb3JlLm11bHRpYXJyYXmUjAxfcmVjb25zdHJ1Y3SUk5Ro
BowHbmRhcnJheZSTlEsAhZRDAWKUh5RSlChLAUsGhZRoC4lDBgAAAQACAJR0lGJhhpRSlGgCKEsBTkOBgAWVdgAAAAAAAACM
GmRhc2tfZGV2YnVmLl9jb21tLnNrZWxldG9ulIwVX2NvbW11bmljYXRpb25fYnVmZmVylJOUSwCMBW51bXB5lIwFZHR5cGWU
k5SMAmkylImIh5RSlChLA4wBPJROTk5K/////0r/////SwB0lGJdlIeUUpQulF2USwaFlGgLToeUYXSUXZRoE2gVSwCFlGgX
h5RSlChLAUsGhZRoC4lDBgAAAQACAJR0lGJhhpRSlGgCKEsBTkOAgAWVdQAAAAAAAACMGmRhc2tfZGV2YnVmLl9jb21tLnNr
ZWxldG9ulIwVX2NvbW11bmljYXRpb25fYnVmZmVylJOUl4wFbnVtcHmUjAVkdHlwZZSTlIwCaTKUiYiHlFKUKEsDjAE8lE5O
Tkr/////Sv////9LAHSUYl2Uh5RSlC6UXZR0lF2UaBNoFUsAhZRoF4eUUpQoSwFLBoWUaAuJQwYAAAEAAgCUdJRiYYaUUpRo
AihLAYwJc2ltdWxhdGVklE5dlEsDhZRoCIwCaTKUiYiHlFKUKEsDjAE8lE5OTkr/////Sv////9LAHSUYk6HlGF0lF2UaBNo
FUsAhZRoF4eUUpQoSwFLBoWUaAuJQwYAAAEAAgCUdJRiYYaUUpR0lC4=
"""


def test_pickles_of_format_1_still_load(backend):
    plain, direct, staged, array = pickle.loads(base64.b64decode(FORMAT_1))
    for found in (plain.to_host(), direct.copy_back().to_host(), staged.copy_back().to_host()):
        np.testing.assert_array_equal(found, np.arange(3, dtype="i2"), strict=True)
    assert array.get().tolist() == [0, 1, 2]


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(ValueError, match="format 2: upgrade"):
        revive((2, "anything"), [])


def test_large_arrays_keep_their_own_frames_among_many_small_ones(backend):
    device = current_device()
    values = [np.arange(3) + i for i in range(MOST_SMALL_FRAMES + 1)]
    values[5:5] = [np.arange(SMALL_BYTES), DATA]
    values.append(-np.arange(SMALL_BYTES))
    parcel = Parcel.pack(list(map(device.upload, values)), device)
    assert len(parcel.frames) == 3
    for found, expected in zip(parcel.to_host(device).unpack(device), values, strict=True):
        np.testing.assert_array_equal(on_host(found), expected, strict=True)
