"""The rendered commands, run as local processes. See pods.py for what is substituted."""

import asyncio
import contextlib
import itertools
import os
import socket
import ssl

import numpy as np
import pytest
import yaml
from distributed import Client, Security, futures_of
from distributed.comm import connect

import dask_devbuf
import dask_devbuf.array as dba
from tests.helm.chart import DASK_CLUSTER, pod_spec, render
from tests.helm.pods import Pod
from tests.helm.programs import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240)]


class Release(contextlib.ExitStack):
    """A running scheduler, and the means to add the chart's other Pods."""

    def __init__(self, directory, **values):
        super().__init__()
        self.directory = directory
        self.objects = render("values-cpu.yaml", **values)
        self.numbers = itertools.count()
        self.names = {}
        self.scheduler = self.pod("Deployment/scheduler")

        service = self.objects["Service/scheduler"]
        [port] = service["spec"]["ports"]
        name = "{name}.{namespace}.svc".format(**service["metadata"])
        self.location = f"127.0.0.1:{self.scheduler.ports[port['targetPort']]}"
        self.names[f"{name}:{port['port']}"] = self.location

    def pod(self, name, objects=None):
        spec = pod_spec((objects or self.objects)[name])
        name = f"{name.partition('/')[2]}-{next(self.numbers):03}"
        return Pod(name, spec, self.directory, self.objects.get("Secret/tls"), self.names)

    def start(self, *pods):
        for pod in pods:
            self.enter_context(pod.start())
        for pod in pods:
            pod.wait_until_ready()

    def security(self):
        return credentials(self.scheduler, self.scheduler)

    def connect(self):
        return Client(f"tls://{self.location}", security=self.security(), set_as_default=False)


def credentials(authority, holder):
    return Security(
        tls_ca_file=authority.env["DASK_DISTRIBUTED__COMM__TLS__CA_FILE"],
        tls_client_cert=holder.env["DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT"],
        tls_client_key=holder.env["DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY"],
    )


def identify(address, **connection_args):
    async def ask():
        comm = await connect(address, timeout=0.5, **connection_args)
        try:
            await comm.write({"op": "identity"})
            return (await comm.read())["type"]
        finally:
            comm.abort()

    return asyncio.run(ask())


def workers_of(client, pod):
    workers = client.scheduler_info(n_workers=-1)["workers"]
    return [address for address, info in workers.items() if info["name"].startswith(pod.name)]


def assert_data_survives_deletion(client, pod):
    # Scattered data cannot be recomputed, so it can only have been moved.
    arrays = {address: np.random.default_rng().random(2**17) for address in workers_of(client, pod)}
    futures = {address: client.scatter(x, workers=[address]) for address, x in arrays.items()}
    assert {holder for [holder] in client.who_has([*futures.values()]).values()} == set(arrays)
    assert arrays
    on_all = client.scatter(pod.name, workers=list(arrays), broadcast=True)

    hook = pod.delete()
    assert hook.returncode == 0, hook.stderr
    assert workers_of(client, pod) == []
    for address, future in futures.items():
        np.testing.assert_array_equal(future.result(timeout=30), arrays[address])
    assert on_all.result(timeout=30) == pod.name


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    with Release(tmp_path_factory.mktemp("pods"), plugin={"poolLimit": "1 GiB"}) as release:
        replicas = release.objects["Deployment/worker"]["spec"]["replicas"]
        release.workers = [release.pod("Deployment/worker") for _ in range(replicas)]
        release.start(release.scheduler, *release.workers)
        yield release


@pytest.fixture(scope="module")
def client(release):
    with release.connect() as client:
        yield client


@pytest.mark.parametrize("name", ["doctor", "demo"])
def test_helm_test_passes_over_mutual_tls(release, name):
    pod = release.pod(f"Pod/{name}")
    assert f"tls://{release.location}" in pod.command
    result = pod.run()
    assert result.returncode == 0, result.stdout + result.stderr


def test_workers_have_the_plugin_with_the_charts_options(client):
    workers = dask_devbuf.report(client).to_dict()
    assert len(workers) == 2
    for address, worker in workers.items():
        assert address.startswith("tls://")
        assert (worker["backend"], worker["pool"]["limit"]) == ("host", 2**30)


def test_metrics_and_dashboard_are_on_the_declared_ports(release):
    pytest.importorskip("bokeh")
    pytest.importorskip("prometheus_client")
    assert "dask_devbuf_" in release.workers[0].get("http-0", "/metrics")
    assert release.scheduler.get("http", "/individual-devbuf")


@pytest.mark.parametrize("server", ["Scheduler", "Worker"])
def test_only_a_client_with_the_releases_certificate_is_answered(release, server, tmp_path):
    location = {
        "Scheduler": release.location,
        "Worker": f"127.0.0.1:{release.workers[0].ports['comm-0']}",
    }[server]
    security = release.security()
    anonymous = ssl.create_default_context(cafile=security.tls_ca_file)
    anonymous.check_hostname = False
    anonymous.verify_flags &= ~ssl.VERIFY_X509_STRICT
    stranger = credentials(release.scheduler, Release(tmp_path).scheduler)

    with pytest.raises(OSError):
        identify(f"tcp://{location}")
    with pytest.raises(OSError):
        identify(f"tls://{location}", ssl_context=anonymous)
    with pytest.raises(OSError):
        identify(f"tls://{location}", **stranger.get_connection_args("client"))
    assert identify(f"tls://{location}", **security.get_connection_args("client")) == server


def test_worker_without_the_plugin_is_not_ready(release, client):
    pod = release.pod("Deployment/worker")
    command = [word for word in pod.container["command"] if "--preload" not in word]
    pod.container = {**pod.container, "command": command}
    with pod.start() as daemon:
        daemon.wait_until(lambda: workers_of(client, pod), "the worker to register")
        probe = pod.execute(pod.container["readinessProbe"])
    wait_until(lambda: not workers_of(client, pod), "the worker to leave")
    assert probe.returncode != 0
    assert "No answer from the dask-devbuf plugin" in probe.stderr
    assert release.workers[0].passes("readinessProbe")


def test_stopped_workers_data_survives(release, client):
    pod = release.pod("Deployment/worker")
    release.start(pod)
    assert_data_survives_deletion(client, pod)


def test_pod_with_two_gpus_runs_two_workers_and_retires_both(release, client):
    objects = render("values-cpu.yaml", worker={"gpus": 2}, plugin={"backend": "simulated"})
    pod = release.pod("Deployment/worker", objects)
    release.start(pod)
    visible = client.run(os.getenv, "CUDA_VISIBLE_DEVICES", workers=workers_of(client, pod))
    assert sorted(visible.values()) == ["0,1", "1,0"]
    assert pod.get("http-0", "/health")
    assert pod.get("http-1", "/health")
    assert_data_survives_deletion(client, pod)


@pytest.mark.ucx
def test_workers_on_ucx_serve_a_client_on_tls(tmp_path):
    pytest.importorskip("distributed_ucxx")
    if [name for _, name in socket.if_nameindex() if name != "lo"]:
        pytest.skip("UCX listens on every interface: run under `unshare -n` with lo up")
    env = [{"name": "UCX_NET_DEVICES", "value": "lo"}]
    plugin = {"backend": "simulated"}
    with Release(tmp_path, ucx={"enabled": True}, plugin=plugin, env=env) as release:
        first, second = release.pod("Deployment/worker"), release.pod("Deployment/worker")
        release.start(release.scheduler, first, second)
        with release.connect() as client:
            assert workers_of(client, first) == [f"ucx://127.0.0.1:{first.ports['comm-0']}"]
            workers = dask_devbuf.report(client).to_dict().values()
            assert [worker["route"] for worker in workers] == ["direct", "direct"]

            host = np.random.default_rng().random((512, 512))
            device = client.persist(dba.asarray(host, chunks=128))
            wait_until(lambda: all(chunk.done() for chunk in futures_of(device)), "the chunks")
            assert_data_survives_deletion(client, first)
            np.testing.assert_array_equal(client.compute(dba.to_host(device)).result(30), host)


def test_commands_of_the_operator_example_start_a_worker_with_the_plugin(tmp_path):
    cluster = yaml.safe_load(DASK_CLUSTER.read_text())["spec"]
    scheduler, worker = (Pod(n, cluster[n]["spec"], tmp_path) for n in ("scheduler", "worker"))
    address = f"tcp://127.0.0.1:{scheduler.ports['tcp-comm']}"
    worker.env.update(
        DASK_SCHEDULER_ADDRESS=address, DASK_WORKER_NAME="worker", DASK_DEVBUF__BACKEND="host"
    )
    with scheduler.start(), worker.start():
        scheduler.wait_until_ready()
        with Client(address, set_as_default=False) as client:
            worker.daemon.wait_until(lambda: workers_of(client, worker), "the worker to register")
            [status] = dask_devbuf.report(client).to_dict().values()
    assert status["backend"] == "host"
