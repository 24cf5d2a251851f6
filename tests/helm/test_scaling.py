"""Groups of workers, and the counts that KEDA reads, with the rendered commands as processes."""

import json
import pickle
import subprocess
from types import SimpleNamespace
from urllib.parse import urlsplit

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, Event, get_worker, wait

from dask_devbuf._compat.distributed import workers_in_shuffles
from dask_devbuf._scheduler import demand, handover
from dask_devbuf._scheduler.demand import Group, pods_needed
from tests.helm.chart import pod_spec
from tests.helm.programs import wait_until
from tests.helm.release import Release, workers_of

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240)]

GROUPS = {"large": {"autoscaling": {"maxReplicas": 3}}, "small": {}}
IDLE = {"worker": 0, "large": 0, "small": 0}


def counts(release):
    """As KEDA would get them."""
    found = {}
    for name in IDLE:
        component = "worker" if name == "worker" else f"worker-{name}"
        (trigger,) = release.objects[f"ScaledObject/{component}"]["spec"]["triggers"]
        url, service = urlsplit(trigger["metadata"]["url"]), release.objects["Service/scaling"]
        (port,) = service["spec"]["ports"]
        assert (
            url.netloc
            == "{name}.{namespace}.svc".format(**service["metadata"]) + f":{port['port']}"
        )
        answer = json.loads(release.scheduler.get(port["targetPort"], f"{url.path}?{url.query}"))
        for key in trigger["metadata"]["valueLocation"].split("."):
            answer = answer[key]
        found[name] = answer
    return found


def becomes(release, **expected):
    wait_until(lambda: counts(release) == IDLE | expected, f"the counts to be {expected}", 20)


def test_groups_scale_from_zero_and_back_each_for_its_own_tasks(tmp_path):
    def where(number):
        return get_worker().name

    with Release(tmp_path, workerGroups=GROUPS, autoscaling={"enabled": True}) as release:
        release.start(release.scheduler)
        assert counts(release) == IDLE
        assert release.scheduler.get("scaling", "/pods?groups=[1]") is None
        assert release.scheduler.get("scaling", "/status") is None
        with release.connect() as client:
            backlog = client.map(where, range(100), resources={"large": 1})
            becomes(release, large=3)
            if metrics := release.scheduler.get("http", "/metrics"):
                assert 'dask_devbuf_pods_needed{group="large"} 3.0' in metrics

            # `helm test` must both bring a worker about and wait for it.
            doctor = release.pod("Pod/doctor")
            (waiter,) = pod_spec(release.objects["Pod/doctor"])["initContainers"]
            with subprocess.Popen(doctor.command_of(waiter), env=doctor.env) as waiting:
                try:
                    becomes(release, large=3, worker=1)
                    assert waiting.poll() is None
                    large, small = (release.pod(f"Deployment/worker-{name}") for name in GROUPS)
                    release.start(large, small)
                    assert waiting.wait(60) == 0
                finally:
                    waiting.kill()

            assert set(client.gather(backlog)) == {large.name}
            other = client.map(where, range(100, 120), resources={"small": 1})
            assert set(client.gather(other)) == {small.name}
            client.cancel(other)
            # Its results keep one Pod.
            becomes(release, large=1)
            assert large.delete().returncode == 0 and not workers_of(client, large)
            assert set(client.gather(backlog)) == {large.name}
            becomes(release, small=1)
            client.cancel(backlog)
            becomes(release)


GPU = {"GPU": 1}
DESCRIBED = [
    Group("worker", {"worker": 2}, workers=1, threads=2, most=50),
    Group("a", {"a": 2, **GPU}, workers=4, threads=2, most=2),
    Group("b", {"b": 2, **GPU}, workers=1, threads=2, most=50),
]


@pytest.fixture
def client():
    options = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=0, processes=False, resources={"worker": 2}, **options) as client:
        yield client


def count_pods(dask_scheduler):
    return list(pods_needed(dask_scheduler, DESCRIBED).values())


def needed(client, tasks):
    scheduler = client.cluster.scheduler
    wait_until(lambda: len(scheduler.tasks) == tasks, "the tasks to arrive")
    return client.run_on_scheduler(count_pods)


@pytest.mark.parametrize(
    ("count", "options", "expected"),
    [
        (1, {}, [1, 0, 0]),
        (200, {}, [10, 0, 0]),
        (5000, {}, [50, 0, 0]),
        (40, {"resources": GPU}, [0, 1, 0]),
        (100, {"resources": GPU}, [0, 2, 2]),
        (40, {"resources": {"b": 2}}, [0, 0, 4]),
        (40, {"resources": {"GPU": 2}}, [0, 0, 0]),
        (40, {"workers": ["nobody"]}, [0, 0, 0]),
    ],
    ids=str,
)
def test_tasks_of_half_a_second_get_pods_that_would_end_them_in_five(
    client, count, options, expected
):
    futures = client.map(abs, range(count), **options)
    assert needed(client, len(futures)) == expected


def test_no_pod_leaves_while_a_long_task_runs(client, monkeypatch):
    client.cluster.scale(3)
    client.wait_for_workers(3)
    future = client.submit(Event("go").wait)
    try:
        assert needed(client, 1) == [1, 0, 0]
        monkeypatch.setattr(demand, "LONG_TASK_SECONDS", 0.2)
        wait_until(lambda: needed(client, 1) == [3, 0, 0], "the task to count as long")
    finally:
        Event("go").set()
    wait(future)


@pytest.mark.filterwarnings("ignore:dask-devbuf. A P2P shuffle")
def test_a_shuffle_keeps_its_pods_and_one_that_stops_all_the_same_says_so(client):
    def wait_for_the_rest(chunk, block_id=None):
        if block_id == (0, 0):
            Event("go").wait()
        return chunk

    client.cluster.scale(3)
    client.wait_for_workers(3)
    scheduler = client.cluster.scheduler
    x = da.ones((6, 6), chunks=(1, 6)).map_blocks(wait_for_the_rest, meta=np.empty((0, 0)))
    # Or Dask would join the chunks first.
    with dask.config.set({"array.chunk-size": x.blocks[0].nbytes}):
        future = client.compute(x.rechunk((6, 1), method="p2p").sum())
    try:
        wait_until(lambda: workers_in_shuffles(scheduler), "the shuffle to start")
        assert client.run_on_scheduler(count_pods) == [3, 0, 0]
        leaving = min(workers_in_shuffles(scheduler))
        client.run_on_scheduler(handover.copy_ahead, [leaving])
        ((_, event),) = client.get_events("warn")
        assert f"shuffle will start again, because {leaving}" in pickle.loads(event["message"])
    finally:
        Event("go").set()
        future.cancel()


@pytest.mark.parametrize(("backend", "expected"), [("cuda", 2), ("host", 10)])
def test_device_data_is_weighed_against_the_pool_too(backend, expected):
    metrics = {"devbuf": {"backend": backend, "pool": {"limit": 64}}}
    idle = {"actors": (), "executing": {}, "processing": ()}
    worker = SimpleNamespace(has_what=[1], nbytes=24, memory_limit=16, metrics=metrics, **idle)
    assert demand._workers_kept([worker] * 4) == expected
