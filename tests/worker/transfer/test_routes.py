"""Data between worker processes, by both routes and over each protocol."""

import operator
import re
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import wait

import dask_devbuf as db
import dask_devbuf.array as dba
from dask_devbuf._compat import ucxx
from dask_devbuf._device.scheduler import current_device
from dask_devbuf._worker.transfer import receive
from dask_devbuf._worker.transfer import route as probe
from dask_devbuf._worker.transfer.landing import landing
from tests.backends import stand_in
from tests.clusters import on_clusters
from tests.probes import ask, on_agent, run, status
from tests.support import DEVICES, MiB, eventually, on_host, values
from tests.tasks import Sparse, is_native, make, matches, pattern, put

LIMIT = 16 * MiB
CLUSTERS = [{"protocol": "tcp"}, {"protocol": "ucx"}, {"protocol": "tls", "security": True}]
OPTIONS = {"backend": "host", "n_workers": 3, "memory_limit": "2 GiB"}

pytestmark = on_clusters(CLUSTERS[0], **OPTIONS)


def plugin(backend, **options):
    return db.DevbufPlugin(backend=backend, pool_limit=LIMIT, **options)


@pytest.fixture(params=["host", *DEVICES])
def backend(request):
    with dask.config.set({"devbuf.backend": request.param}):
        yield request.param


every_protocol = on_clusters(*CLUSTERS, **OPTIONS)
tcp_and_ucx = on_clusters(*CLUSTERS[:2], **OPTIONS)
only_devices = pytest.mark.parametrize("backend", DEVICES, indirect=True)
both_routes = pytest.mark.parametrize("route", ["auto", "staged"])


@pytest.fixture
def route():
    return "auto"


@pytest.fixture(autouse=True)
def fresh_plugin(client, backend, route):
    client.register_plugin(plugin(backend, route=route))
    yield
    client.register_plugin(plugin(backend))


@pytest.fixture(autouse=True)
def copies_stay(client):
    """Dask would drop a receiver's copy as a spare, at any moment."""
    client.amm.stop()


@pytest.fixture
def taken(client, backend, route):
    """The route that data should take."""
    direct = route == "auto" and (backend == "host" or client.protocol == "ucx")
    return "direct" if direct else "staged"


def sent(client, name=0):
    return {route: nbytes for route, nbytes in status(client, name)["sent"].items() if nbytes}


def replace_plugin(client, name, replacement):
    """Change one worker only."""

    async def replace(dask_worker):
        await dask_worker.plugin_remove("devbuf")
        if replacement:
            await dask_worker.plugin_add(replacement, catch_errors=False)

    ask(client, replace, on=name)


@both_routes
@every_protocol
def test_bytes_are_counted_on_the_route_that_they_take(client, taken):
    source = run(client, make, 3, 4, on=0)
    assert run(client, matches, source, 3, 4, on=1).result()
    assert sent(client) == {taken: 4 * MiB}
    receiver = status(client, 1)
    assert (receiver["route"], receiver["pool"]["in_use"]) == (taken, 4 * MiB)
    assert receiver["route_reason"]


def layouts():
    """Host arrays, and how to view each once it is on the device."""
    cube = np.arange(48 * 40 * 24, dtype="f8").reshape(48, 40, 24)
    views = [
        operator.methodcaller("transpose"),
        operator.methodcaller("transpose", 1, 0, 2),
        *map(operator.itemgetter, [np.s_[::2, 3:], np.s_[::-1, :, ::-2], np.s_[5], np.s_[:0]]),
        lambda a: np.broadcast_to(a[0, 0], (900, 24)),
    ]
    dtypes = ["?", "u1", "i2", "f2", "f4", "c16"]
    same = [np.array(2.5), np.empty((3, 0)), *(cube.astype("i8").astype(t) for t in dtypes)]
    return [*((cube, view) for view in views), *((array, lambda a: a) for array in same)]


def zoo():
    arrays = [view(put(array)) for array, view in layouts()]
    buffer = db.DeviceBuffer.from_host(pattern(1, 0.25))
    return {
        "arrays": arrays,
        "nested": [("text", {"deep": (1, arrays[0])})],
        "buffer": buffer,
        "travelling": db.CommunicationBuffer.adopt(db.DeviceBuffer.from_host(pattern(2, 0.25))),
        "host": pattern(3, 0.25),
    }


def check_array(found, index):
    array, view = layouts()[index]
    assert is_native(found)
    np.testing.assert_array_equal(on_host(found), view(array), strict=True)


def check_zoo(value):
    for index, found in enumerate(value["arrays"]):
        check_array(found, index)
    check_array(value["nested"][0][1]["deep"][1], 0)
    np.testing.assert_array_equal(value["buffer"].to_host(), pattern(1, 0.25), strict=True)
    np.testing.assert_array_equal(value["travelling"].copy_back().to_host(), pattern(2, 0.25))
    np.testing.assert_array_equal(value["host"], pattern(3, 0.25), strict=True)
    return len(value["arrays"]) == len(layouts())


def to_disk(agent):
    agent.process.arbiter.clear_device()
    while agent.store.fast:
        assert agent.store.evict() >= 0


@both_routes
@every_protocol
def test_any_layout_dtype_and_nesting_crosses_between_workers(client):
    whole = run(client, zoo, on=0)
    singles = [run(client, lambda z, i: z["arrays"][i], whole, i, on=0) for i in range(15)]
    assert run(client, check_zoo, whole, on=1).result()
    run(client, lambda all: [check_array(a, i) for i, a in enumerate(all)], singles, on=2).result()


@tcp_and_ucx
def test_any_layout_dtype_and_nesting_survives_scatter_gather_and_disk(client):
    (scattered,) = client.scatter([zoo()], workers=[0], hash=False)
    singles = client.scatter(zoo()["arrays"], workers=[0], hash=False)
    for _ in ("in memory", "from disk"):
        assert check_zoo(client.gather(scattered))
        for index, found in enumerate(client.gather(singles)):
            check_array(found, index)
        on_agent(client, to_disk)
    assert run(client, check_zoo, scattered, on=1).result()
    assert run(client, check_zoo, scattered, on=0).result()


@tcp_and_ucx
def test_host_data_beside_device_data_lands_in_ordinary_memory(client, backend):
    sources = [run(client, pattern, 1, on=0), run(client, make, 2, on=0)]
    wait(sources)
    check = run(client, lambda a, b: type(a) is np.ndarray and matches(b, 2), *sources, on=1)
    assert check.result()
    assert status(client, 1)["pool"]["in_use"] == (2 if backend == "host" else 1) * MiB
    assert ask(client, lambda: current_device().staging.stats().in_use, on=1) == 0


@only_devices
@both_routes
@tcp_and_ucx
def test_a_type_with_a_cuda_serializer_crosses_alone_and_in_containers(client, taken):
    bare = run(client, Sparse.make, 1, on=0)
    boxed = run(client, lambda: (0, {"parts": [Sparse.make(2)]}), on=0)
    check = run(
        client, lambda a, b: a.matches(1) and b[1]["parts"][0].matches(2), bare, boxed, on=1
    )
    assert check.result()
    assert sent(client) == {taken: 2 * MiB}


@only_devices
@tcp_and_ucx
def test_spilled_data_is_served_with_no_device_allocation(client):
    sources = [run(client, make, 0, 2, on=0), run(client, Sparse.make, 1, on=0)]
    wait(sources)
    on_agent(client, lambda agent: agent.process.arbiter.clear_device())
    before = status(client)["pool"]
    assert run(client, lambda a, b: matches(a, 0, 2) and b.matches(1), *sources, on=1).result()
    assert (before["in_use"], status(client)["pool"]["requests"]) == (0, before["requests"])
    assert sent(client) == {"staged": 3 * MiB}


@both_routes
@tcp_and_ucx
def test_many_workers_send_one_twice_its_budget(client, backend, taken):
    # On a device the senders have spilled some of these, and hold the rest.
    wait(sources := [run(client, make, seed, on=1 + seed % 2) for seed in range(31)])
    sources.append(run(client, make, 31, on=2))
    # The newest goes alone. Dask may ask for the others in batches too large to be taken directly.
    assert run(client, matches, sources[31], 31, on=0).result()
    assert eventually(lambda: sent(client, 2)) == {taken: MiB}
    assert all(client.gather([run(client, matches, s, i, on=0) for i, s in enumerate(sources)]))
    assert sum(sum(sent(client, name).values()) for name in (1, 2)) == 2 * LIMIT


@only_devices
@tcp_and_ucx
def test_arrivals_at_a_full_device_wait_on_the_host(client, taken):
    source = run(client, make, 0, 8, on=1)
    ballast = run(client, make, 1, 12, on=0)
    wait([source, ballast])
    client.replicate(source)
    assert ask(client, lambda dask_worker: len(dask_worker.data.entries)) == 2
    assert status(client)["pool"]["in_use"] == 12 * MiB
    assert status(client)["fallbacks"] == (taken == "direct")
    assert run(client, matches, source, 0, 8, on=0).result()


@only_devices
@tcp_and_ucx
def test_a_staged_peer_is_sent_no_device_frames(client, backend):
    replace_plugin(client, 1, plugin(backend, route="staged"))
    for sender, receiver in ((0, 1), (1, 2)):
        assert run(client, matches, run(client, make, 1, on=sender), 1, on=receiver).result()
        assert sent(client, sender) == {"staged": MiB}


@tcp_and_ucx
def test_a_peer_without_the_plugin_sends_and_receives(client, backend):
    def plain(array, seed):
        return type(array).__name__ != "Parcel" and np.array_equal(on_host(array), pattern(seed))

    replace_plugin(client, 1, None)
    sources = [run(client, make, seed, on=0) for seed in (0, 1)]
    wait(sources)
    if backend != "host":
        assert on_agent(client, lambda agent: agent.spiller.spill_one())
    assert all(client.gather([run(client, plain, s, i, on=1) for i, s in enumerate(sources)]))
    back = run(client, lambda array: array + 5, sources[0], on=1)
    assert run(client, matches, back, 5, on=2).result()


@only_devices
def test_numpy_arrays_from_a_host_worker_stay_numpy_arrays(client):
    replace_plugin(client, 1, plugin("host"))
    assert run(client, type, run(client, make, 1, on=1), on=0).result() is np.ndarray


def fail_to_load():
    raise LookupError("this value cannot be loaded")


class Unloadable:
    def __reduce__(self):
        return fail_to_load, ()


@only_devices
def test_a_value_that_cannot_be_loaded_fails_its_task(client):
    source = run(client, lambda: (make(0), Unloadable()), on=0)
    with pytest.raises(LookupError, match="cannot be loaded"):
        run(client, len, source, on=1).result(timeout=20)


def test_stock_p2p_rechunk_works(client):
    data = np.arange(256 * 256.0).reshape(256, 256)
    x = dba.asarray(data, chunks=(64, 256))
    np.testing.assert_array_equal(values(da.rechunk(x, (256, 64), method="p2p")), data)


@only_devices
def test_stock_p2p_shuffle_works(client):
    pandas = pytest.importorskip("pandas")
    pytest.importorskip("pyarrow")
    dd = pytest.importorskip("dask.dataframe")
    frame = pandas.DataFrame({"key": np.arange(400) % 17, "value": np.arange(400)})
    shuffled = dd.from_pandas(frame, 4).shuffle("key", shuffle_method="p2p")
    pandas.testing.assert_frame_equal(shuffled.compute().sort_index(), frame)


def spoil_frames():
    """Have the probe's pattern miss the device memory that waits for it."""
    probe.landing = lambda frames: landing(())


def mend_frames():
    probe.landing = landing


@only_devices
@every_protocol
def test_a_probe_that_fails_falls_back_and_says_why(client, backend):
    if client.protocol != "ucx":
        assert f"{client.protocol} cannot carry device memory" in status(client)["route_reason"]
        return
    assert "pattern crossed" in status(client)["route_reason"]
    ask(client, spoil_frames)
    try:
        client.register_plugin(plugin(backend))
        assert status(client)["route"] == "staged"
        assert "a test transfer of device memory failed" in status(client)["route_reason"]
        assert run(client, matches, run(client, make, 1, on=1), 1, on=0).result()
        with pytest.raises(ValueError, match=r"worker 0 .* route='direct' cannot work"):
            client.register_plugin(plugin(backend, route="direct"))
    finally:
        ask(client, mend_frames)
        client.register_plugin(plugin(backend))


@only_devices
@on_clusters(CLUSTERS[1], **OPTIONS)
def test_the_first_transfer_from_a_peer_proves_the_route_and_tells_of_ipc(client, backend):
    assert (
        status(client, 1)["ipc"] is None and "IPC is untried" in status(client, 1)["route_reason"]
    )
    assert run(client, matches, run(client, make, 1, on=0), 1, on=1).result()
    found = status(client, 1)
    if backend == "cuda" and not stand_in.ACTIVE:
        assert found["ipc"] and "1 other worker by CUDA IPC" in found["route_reason"]
    else:
        assert found["ipc"] is False
        assert re.search("1 other worker without CUDA IPC, over .*tcp", found["route_reason"])


def claim_ipc(agent, can_map):
    """Only a card has that transport."""
    agent.undo.enter_context(mock.patch.object(ucxx, "transports_of", lambda comm: ["cuda_ipc"]))
    agent.undo.enter_context(mock.patch.object(agent.device.backend, "can_map", lambda _: can_map))


@pytest.mark.parametrize("backend", ["simulated"], indirect=True)
@pytest.mark.parametrize("can_map", [True, False])
@on_clusters(CLUSTERS[1], **OPTIONS)
def test_ipc_counts_only_between_cards_that_can_map_each_other(client, can_map):
    on_agent(client, claim_ipc, can_map, on=1)
    assert run(client, matches, run(client, make, 1, on=0), 1, on=1).result()
    assert status(client, 1)["ipc"] is can_map
    assert ("by CUDA IPC" in str(db.report(client))) is can_map


def spoil_arrivals(agent):
    """Have a peer's device frames miss the memory that waits for them."""
    agent.undo.enter_context(mock.patch.object(receive, "landing", lambda frames: landing(())))


@pytest.mark.parametrize("backend", ["simulated"], indirect=True)
@on_clusters(CLUSTERS[1], **OPTIONS)
def test_a_peer_whose_device_memory_arrives_changed_is_staged_from_then_on(client):
    on_agent(client, spoil_arrivals, on=1)
    for seed in (1, 2):
        assert run(client, matches, run(client, make, seed, on=0), seed, on=1).result(timeout=60)
    assert "arrived changed, so its data is staged" in status(client, 1)["route_reason"]
    assert status(client, 1)["fallbacks"] == 1
    assert eventually(lambda: status(client, 0)["sent"]["staged"] == 2 * MiB)
