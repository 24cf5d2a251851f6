"""The rendered commands, run as local processes. See pods.py for what is substituted."""

import asyncio
import base64
import datetime
import os
import socket
import ssl
import time

import dask
import dask.array as da
import numpy as np
import pytest
import yaml
from distributed import Client, futures_of
from distributed.comm import connect, listen

import dask_devbuf
import dask_devbuf.array as dba
from tests.helm.chart import DASK_CLUSTER, render
from tests.helm.pods import Pod
from tests.helm.programs import wait_until
from tests.helm.release import Release, credentials, workers_of
from tests.monitor.browser import chromium
from tests.support import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240)]


def identify(address, **connection_args):
    async def ask():
        comm = await connect(address, timeout=0.5, **connection_args)
        try:
            await comm.write({"op": "identity"})
            return (await comm.read())["type"]
        finally:
            comm.abort()

    return asyncio.run(ask())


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


def test_the_page_is_live_on_the_scheduler_as_the_chart_starts_it(release, client, tmp_path):
    names = [status["name"] for status in dask_devbuf.report(client).to_dict().values()]
    with chromium(tmp_path) as browser:
        browser.open(f"http://127.0.0.1:{release.scheduler.ports['http']}")
        assert eventually(lambda: browser.texts(".name") == names)
        held = client.submit(dask_devbuf.DeviceBuffer, 2**26, pure=False)
        assert eventually(lambda: "64.00 MiB of 2.00 GiB in use" in browser.texts(".facts li"))
        assert browser.errors == []
    held.release()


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


def test_a_worker_retired_in_the_middle_of_a_job_loses_no_result(release, client):
    def slowly(number):
        time.sleep(0.05)
        return number, os.getpid()

    release.start(pod := release.pod("Deployment/worker"))
    (pid,) = client.run(os.getpid, workers=workers_of(client, pod)).values()
    futures = client.map(slowly, range(600))
    wait_until(lambda: sum(future.done() for future in futures) > 60, "the job to start")
    made_there = {n for n, maker in client.gather([f for f in futures if f.done()]) if maker == pid}
    hook = pod.delete()
    assert hook.returncode == 0, hook.stderr
    results = client.gather(futures)
    assert [number for number, _ in results] == list(range(600))
    assert made_there and all(results[number][1] == pid for number in made_there)


def test_a_shuffle_that_would_overfill_the_volume_fails_and_the_worker_goes_on(release, client):
    def on_disk(pod):
        return sum(file.stat().st_size for file in (pod.directory / "spill").rglob("*"))

    def rechunked(side):
        x = da.ones((side, side), chunks=(side // 8, -1))
        return x.rechunk((-1, side // 8), method="p2p").sum()

    values = {"workerGroups": {"tiny": {"spillSize": "4Mi"}}}
    release.start(pod := release.pod("Deployment/worker-tiny", render("values-cpu.yaml", **values)))
    there = {"workers": workers_of(client, pod)}
    try:
        with dask.annotate(**there), dask.config.set({"optimization.fuse.active": False}):
            too_large, fitting = rechunked(2048), rechunked(512)
            with pytest.raises(Exception, match=r"disk space|P2P"):
                client.compute(too_large, optimize_graph=False).result(timeout=60)
            assert on_disk(pod) < 4 * 2**20
            assert "Raise the chart's spillSize" in pod.daemon.log.read_text()
            # Each takes over half of the volume, so the first must have given its part back.
            for _ in range(2):
                future = client.compute(fitting, optimize_graph=False)
                assert future.result(timeout=60) == 512**2
                future.release()
                wait_until(lambda: on_disk(pod) < 2**20, "the shuffle's files to go")
    finally:
        pod.delete()


def test_stopped_workers_data_survives(release, client):
    pod = release.pod("Deployment/worker")
    release.start(pod)
    assert_data_survives_deletion(client, pod)


def test_pod_with_two_gpus_runs_two_workers_gets_a_lost_one_back_and_retires_both(release, client):
    objects = render("values-cpu.yaml", worker={"gpus": 2}, plugin={"backend": "simulated"})
    pod = release.pod("Deployment/worker", objects)
    release.start(pod)
    visible = client.run(os.getenv, "CUDA_VISIBLE_DEVICES", workers=workers_of(client, pod))
    assert sorted(visible.values()) == ["0,1", "1,0"]
    assert pod.get("http-0", "/health")
    assert pod.get("http-1", "/health")

    lost, kept = workers_of(client, pod)
    before = client.run(os.getpid, workers=[lost, kept])
    client.retire_workers([lost])
    pod.daemon.wait_until(lambda: len(workers_of(client, pod)) == 2, "the worker to come back")
    pod.wait_until_ready()
    after = client.run(os.getpid, workers=[lost, kept])
    assert (after[lost] != before[lost], after[kept]) == (True, before[kept])
    assert_data_survives_deletion(client, pod)


def issue(authority, name):
    """A Secret as cert-manager makes it, with an ECDSA key and a certificate for *name*."""
    x509 = pytest.importorskip("cryptography.x509")
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    def signed(subject, key, is_authority):
        now, names = datetime.datetime.now(datetime.UTC), x509.Name.from_rfc4514_string
        builder = x509.CertificateBuilder(
            names("CN=authority"),
            names(f"CN={subject}"),
            key.public_key(),
            x509.random_serial_number(),
            now - datetime.timedelta(hours=1),
            now + datetime.timedelta(hours=1),
        ).add_extension(x509.BasicConstraints(is_authority, None), critical=True)
        return builder.sign(authority, hashes.SHA256()).public_bytes(pem)

    pem, key = serialization.Encoding.PEM, ec.generate_private_key(ec.SECP256R1())
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    files = {
        "ca.crt": signed("authority", authority, True),
        "tls.crt": signed(name, key, False),
        "tls.key": key.private_bytes(pem, *plain),
    }
    data = {file: base64.b64encode(content) for file, content in files.items()}
    return {"metadata": {"name": "trial-certificate"}, "data": data}


def test_running_pods_take_up_a_renewed_certificate(tmp_path):
    ec = pytest.importorskip("cryptography.hazmat.primitives.asymmetric.ec")
    authority = ec.generate_private_key(ec.SECP256R1())

    def name_shown(port):
        context = release.security().get_connection_args("client")["ssl_context"]
        with context.wrap_socket(socket.create_connection(("127.0.0.1", port))) as connection:
            # Wait for Dask's greeting. Python 3.12 on OpenSSL 3.6 keeps the error of a write to a
            # peer that has left, and raises it again on another connection (CPython issue 148594).
            assert connection.recv(4096)
            return connection.getpeercert()["subject"][0][0][1]

    async def name_sent(dask_worker):
        """What the worker shows when it is the one that connects."""
        names = asyncio.Queue()

        async def note(comm):
            await names.put(comm.stream.socket.getpeercert()["subject"][0][0][1])
            await comm.close()

        settings = dask_worker.security.get_listen_args("worker")
        async with listen("tls://127.0.0.1:0", note, **settings) as listener:
            await (await connect(listener.contact_address, **dask_worker.connection_args)).close()
            return await names.get()

    tls = {"certManager": {"enabled": True}}
    with Release(tmp_path, secret=issue(authority, "first"), tls=tls) as release:
        release.start(release.scheduler, worker := release.pod("Deployment/worker"))
        ports = release.scheduler.ports["comm"], worker.ports["comm-0"]
        with release.connect() as client:
            held = client.scatter(7)
            assert [*map(name_shown, ports)] == ["first"] * 2
            for pod in (release.scheduler, worker):
                for file, content in issue(authority, "second")["data"].items():
                    (pod.directory / "tls" / file).write_bytes(base64.b64decode(content))
            wait_until(lambda: [*map(name_shown, ports)] == ["second"] * 2, "the new certificate")
            assert [*client.run(name_sent).values()] == ["second"]
            assert held.result() == 7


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
