import json
import threading

import dask
import pytest
from distributed import Client, Security

import dask_devbuf as db
from dask_devbuf._backends import discovery
from dask_devbuf._cli import doctor, doctor_bandwidth, doctor_cluster, doctor_gpus
from dask_devbuf._cli.finding import error
from dask_devbuf._monitor.silence import Answer, Identity
from dask_devbuf._worker.agent import agents
from tests.clusters import cluster_client
from tests.monitor.recorded import as_first_release
from tests.support import MiB, eventually, total

GiB = 2**30
RELEASE = threading.Event()


def pretend(dask_worker, identity):
    agents[dask_worker.address].device.backend.identity = lambda: identity


def hold():
    RELEASE.wait(60)


@pytest.fixture(autouse=True)
def no_machine_checks(monkeypatch):
    """They have their own tests, and starting UCX takes a second."""
    monkeypatch.setattr(doctor, "check_machine", lambda: iter(()))


@pytest.fixture
def examine(run):
    def examine(address, *, ok):
        result = run("doctor", address, "--json")
        verdict = json.loads(result.stdout)
        assert (verdict["ok"], result.exit_code) == (ok, 0 if ok else 1), result.stdout
        assert all(finding["fix"] for finding in verdict["cluster"] if finding["level"] != "ok")
        return verdict["cluster"]

    return examine


@pytest.fixture
def local(bare):
    bare.register_plugin(db.DevbufPlugin(backend="simulated", pool_limit="8 MiB"))
    return bare


def only(findings, check, level="ok"):
    return [f for f in findings if (f["check"], f["level"]) == (check, level)]


def facts(gpu=None, process=1, limit=30 * GiB, backend="cuda", **versions):
    status = {"backend": backend, "pool": {"limit": limit}}
    return doctor_cluster.Facts(status, True, False, versions, ("pod", process), gpu, 80 * GiB, [])


def test_healthy_cluster_shows_routes_and_measures_real_transfers(client, examine):
    before = total(client, "sent", "staged")
    findings = examine(client.scheduler.address, ok=True)
    assert {finding["level"] for finding in findings} == {"ok"}
    workers = [finding["data"] for finding in only(findings, "worker")]
    assert {worker["address"] for worker in workers} == set(client.nthreads())
    assert all("tcp cannot carry" in worker["route_reason"] for worker in workers)

    pairs = [finding["data"] for finding in only(findings, "bandwidth")]
    assert [(pair["route"], pair["bytes"]) for pair in pairs] == [("staged", 8 * MiB)] * 2
    assert all(pair["bytes_per_second"] > 0 for pair in pairs)
    assert total(client, "sent", "staged") - before == 2 * doctor_bandwidth.ROUNDS * 8 * MiB
    assert eventually(lambda: not client.cluster.scheduler.tasks)


def test_clients_own_gpu_does_not_fail_the_cluster_and_names_stay_text(local, run, monkeypatch):
    monkeypatch.setattr(doctor, "check_machine", lambda: iter([error("backend", "none", "buy")]))
    for worker in local.cluster.scheduler.workers.values():
        monkeypatch.setattr(worker, "name", "\x1b[2J\nforged")
    result = run("doctor", local.scheduler.address)
    monkeypatch.undo()
    assert result.exit_code == 0
    assert r"\x1b[2J\nforged: simulated backend" in result.output
    assert result.output.endswith("Ready: 1 warning.\n")


def test_doctor_and_demo_take_tls_from_the_config(run, examine, tmp_path, monkeypatch):
    pytest.importorskip("cryptography")
    security = Security.temporary()
    (tmp_path / "cert").write_text(security.tls_ca_file)
    (tmp_path / "key").write_text(security.tls_client_key)
    tls = {"ca-file": "cert", "client.cert": "cert", "client.key": "key"}
    config = {f"distributed.comm.tls.{key}": str(tmp_path / file) for key, file in tls.items()}
    monkeypatch.setattr("dask_devbuf._cli.demo_table.GeneratedTable.shape", (64, 64))
    options = {"processes": False, "protocol": "tls", "host": "127.0.0.1", "security": security}
    with cluster_client("host", pool_limit="8 MiB", **options) as client:
        address = client.scheduler.address
        assert "distributed.comm.tls" in examine(address, ok=False)[0]["fix"]
        assert "connecting" not in {each.status for each in Client._instances}
        with dask.config.set(config):
            assert len(only(examine(address, ok=True), "bandwidth")) == 2
            assert "over tls" in run("demo", "--scheduler", address).output


def test_dead_address_is_an_error(examine, dead_address):
    (finding,) = examine(dead_address, ok=False)
    assert f"cannot connect to {dead_address}" in finding["detail"]


def test_missing_plugin_failed_plugin_and_no_workers_are_errors(bare, examine):
    address = bare.scheduler.address
    fixes = [finding["fix"] for finding in only(examine(address, ok=False), "worker", "error")]
    assert ["--preload dask_devbuf.preload" in fix for fix in fixes] == [True, True]

    with pytest.raises(ValueError, match="direct"):
        bare.register_plugin(db.DevbufPlugin(backend="simulated", route="direct"))
    assert "failed to start" in only(examine(address, ok=False), "worker", "error")[0]["detail"]

    bare.cluster.scale(0)
    assert eventually(lambda: not bare.nthreads())
    assert "has no workers" in examine(address, ok=False)[0]["detail"]


def test_worker_on_an_older_release_counts_as_one_without_the_plugin(local, examine, monkeypatch):
    agent = agents[local.cluster.workers[0].address]
    older = as_first_release(agent.status())
    monkeypatch.setattr(agent, "status", lambda: older)
    findings = examine(local.scheduler.address, ok=False)
    assert [f["detail"] for f in only(findings, "worker", "error")] == [
        "0: does not have the plugin"
    ]
    assert [f["data"]["name"] for f in only(findings, "worker")] == ["1"]


def test_frozen_worker_does_not_hide_the_other(local, examine, monkeypatch):
    async def hang(comm, **message):
        await comm.read()

    monkeypatch.setattr(doctor_cluster, "ANSWER_SECONDS", 1.5)
    monkeypatch.setitem(local.cluster.workers[0].handlers, "run", hang)
    findings = examine(local.scheduler.address, ok=False)
    assert only(findings, "worker", "error")[0]["detail"] == "0: no answer in 1.5 s"
    assert only(findings, "worker")[0]["data"]["name"] == "1"


def test_worker_that_cannot_serve_data_fails_its_pair(local, examine, monkeypatch):
    monkeypatch.setitem(
        local.cluster.workers[0].handlers, "get_data", lambda comm, **_: comm.abort()
    )
    findings = examine(local.scheduler.address, ok=False)
    assert "0 to 1: the transfer failed" in only(findings, "bandwidth", "error")[0]["detail"]
    assert "1 to 0" in only(findings, "bandwidth")[0]["detail"]


def test_busy_cluster_and_fallbacks_are_only_warnings(local, examine, monkeypatch):
    monkeypatch.setattr(doctor_bandwidth, "START_SECONDS", 0.2)
    agents[local.cluster.workers[0].address].traffic.fallbacks = 2
    busy = [local.submit(hold, workers=[worker], pure=False) for worker in local.nthreads()]
    try:
        assert eventually(lambda: all(w.state.executing for w in local.cluster.workers.values()))
        findings = examine(local.scheduler.address, ok=True)
    finally:
        RELEASE.set()
    assert len(only(findings, "bandwidth", "warning")) == len(local.gather(busy))
    assert "2 direct fetches fell back" in only(findings, "route", "warning")[0]["detail"]


def test_second_best_is_a_warning_unless_it_was_asked_for(bare, monkeypatch):
    def checks(**options):
        monkeypatch.setattr(discovery, "find_driver", lambda: None)
        bare.register_plugin(db.DevbufPlugin(**options))
        monkeypatch.setattr(discovery, "find_driver", lambda: discovery.Driver(13000, 1))
        agent = agents[bare.cluster.workers[0].address]
        return [
            finding.check for finding in doctor_cluster._check_auto_options(agent, uses_ucx=True)
        ]

    assert checks() == ["backend"]
    assert checks(backend="simulated") == ["route"]
    assert checks(backend="host", route="staged") == []


def test_worker_without_the_package_is_told_to_install_it():
    missing = ModuleNotFoundError("No module named 'dask_devbuf'")
    answer = Answer(Identity("0", "tcp://127.0.0.1:1", 1), False, None, missing)
    (finding,) = doctor_cluster.check_worker(answer)
    assert finding.level == "error"
    assert "install" in finding.fix


def test_version_mismatch_names_who_has_what():
    client = {"python": "3.12.1", "numpy": "2.3.0", "cupy-cuda13x": "1"}
    workers = {
        str(n): facts(python="3.12.9", numpy="2.4.0", **{"rmm-cu13": "26.10"}) for n in range(9)
    }
    workers["0"].versions.update({"cupy-cuda13x": "14.2"})
    workers["8"].versions["rmm-cu13"] = "26.12"
    numpy, rmm = doctor_cluster.check_versions(client, {"numpy": "2.3.0"}, workers)
    assert numpy.detail.startswith("numpy is 2.3.0 on the client, the scheduler; 2.4.0 on worker 0")
    assert numpy.detail.endswith("worker 4, and 4 more")
    assert rmm.detail.endswith("26.12 on worker 8")


@pytest.mark.parametrize(
    ("other", "levels"),
    [
        (facts(("a", "bus 1"), process=2), ["warning"]),
        (facts(("a", "bus 1"), process=2, limit=60 * GiB), ["error"]),
        (facts(("a", "bus 1"), process=1, limit=60 * GiB), []),
        (facts(("a", "bus 2"), process=2), []),
        (facts(("b", "bus 1"), process=2), []),
    ],
    ids=["fits", "overflows", "same process", "other GPU", "other machine"],
)
def test_two_workers_on_one_gpu(other, levels):
    findings = doctor_cluster.check_sharing({"one": facts(("a", "bus 1")), "two": other})
    assert [finding.level for finding in findings] == levels


def test_worker_processes_that_name_one_gpu_are_found(client, examine):
    client.run(pretend, identity="0000:17:00.0")
    try:
        (finding,) = only(examine(client.scheduler.address, ok=True), "sharing", "warning")
    finally:
        client.run(pretend, identity=None)
    assert finding["detail"] == "workers 0, 1 are on one GPU, 0000:17:00.0"


def test_mig_slices_of_one_card_are_told_apart(monkeypatch):
    def locate(uuid):
        gpus = [doctor_gpus.NvmlGpu(0, uuid, "slice", GiB, GiB, alias="MIG-GPU-a/1/0")]
        monkeypatch.setattr(doctor_gpus, "inventory", lambda: doctor_gpus.Inventory("580", gpus))
        return doctor_cluster._locate("bus 1")

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert locate("MIG-1") == locate("MIG-1") != locate("MIG-2")


def test_mixed_backends_are_a_warning():
    (finding,) = doctor_cluster.check_backends({"a": facts(), "b": facts(backend="host")})
    assert "cuda on a; host on b" in finding.detail


@pytest.mark.parametrize("count", [0, 1, 2, 3, 8, 9, 1000])
def test_sample_is_bounded_and_spread(count):
    pairs = doctor_bandwidth.sample_pairs(range(count))
    assert len({sender for sender, _ in pairs}) == len(pairs) == (min(count, 8) if count > 1 else 0)
    assert all(sender != receiver for sender, receiver in pairs)
    assert count < 2 or pairs[-1][0] >= count // 2
