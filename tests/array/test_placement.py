import operator

import pytest
from distributed import Client, LocalCluster, wait

from dask_devbuf._scheduler.placement import ADDRESSED, use_placement


@pytest.fixture
def client():
    options = {"processes": False, "host": "127.0.0.1", "protocol": "tcp"}
    with (
        LocalCluster(n_workers=2, dashboard_address="127.0.0.1:0", **options) as cluster,
        Client(cluster) as client,
    ):
        use_placement(client)
        yield client


def addressed_to(client, slot):
    return client.submit(int, key=(f"{ADDRESSED}token", slot))


def holders(client, future):
    wait(future)
    return list(client.who_has([future])[future.key])


@pytest.mark.parametrize("loose", [False, True])
def test_workers_that_the_user_named_win_over_a_hint(client, loose):
    first, second = sorted(client.nthreads())
    pack = addressed_to(client, 0)
    named = client.submit(operator.neg, pack, workers=[second], allow_other_workers=loose)
    hinted = client.submit(operator.pos, pack)
    assert (holders(client, named), holders(client, hinted)) == ([second], [first])


def test_a_hint_is_renewed_when_its_worker_is_lost(client):
    first, second = sorted(client.nthreads())
    hinted = client.submit(operator.pos, addressed_to(client, 0))
    assert holders(client, hinted) == [first]
    scheduler = client.cluster.scheduler
    client.sync(scheduler.remove_worker, first, stimulus_id="test")
    assert scheduler.tasks[hinted.key].worker_restrictions == {second}
