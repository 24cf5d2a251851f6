"""The levels of spilled results are kept as running counts. These tests count them afresh."""

import dask_devbuf as db
from dask_devbuf._comm.parcel import Parcel
from tests.clusters import on_clusters
from tests.probes import all_match, ask, fill, on_agent, status
from tests.support import MiB, eventually

pytestmark = on_clusters("simulated", n_workers=1, memory_limit="2 GiB")


def counted_afresh(agent):
    with agent.store.lock:
        values = [agent.store.peek(key) for key in agent.store]
        frames = [frame for value in values if type(value) is Parcel for frame in value.frames]
        pinned = sum(frame.nbytes for frame in frames if agent.device.is_pinned(frame))
        levels = agent.store.levels()
    return levels == levels | {"pinned": pinned, "host": sum(f.nbytes for f in frames) - pinned}


def test_the_levels_follow_results_to_the_host_to_dasks_disk_and_back(client):
    limits = {"pool_limit": "16 MiB", "staging_limit": "8 MiB"}
    client.register_plugin(db.DevbufPlugin(backend="simulated", **limits))

    def levels():
        assert on_agent(client, counted_afresh)
        return {place: round(n / MiB) for place, n in status(client)["spilled_now"].items()}

    def evict_all(dask_worker):
        while dask_worker.data.fast:
            dask_worker.data.evict()

    futures = fill(client, 16)
    assert eventually(lambda: levels() == {"pinned": 6, "host": 14, "disk": 0})
    assert status(client)["memory"]["host"] == 14 * MiB
    ask(client, evict_all)
    assert levels() == {"pinned": 0, "host": 0, "disk": 20}
    on_agent(client, lambda agent, key: bool(agent.store.spilled_form(key)), futures[0].key)
    assert levels() == {"pinned": 0, "host": 2, "disk": 18}
    assert all_match(client, futures)
    assert sum(levels().values()) >= 16
    del futures
    assert eventually(lambda: levels() == {"pinned": 0, "host": 0, "disk": 0})
