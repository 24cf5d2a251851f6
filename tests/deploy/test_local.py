import asyncio
import importlib.util
import os
import sys
from collections import Counter
from types import SimpleNamespace

import dask
import pytest
from distributed import Client, LocalCluster

import dask_devbuf as db
from dask_devbuf._compat import ucxx as ucxx_internals
from dask_devbuf._deploy import local, nvlink
from dask_devbuf._worker.agent import agents
from tests.clusters import ON_LOOPBACK, cluster_client

QUICK = {
    "n_workers": 1,
    "threads_per_worker": 2,
    "processes": False,
    "protocol": "tcp",
    **ON_LOOPBACK,
}


@pytest.fixture
def given(monkeypatch):
    """The options that LocalCluster would get, with no cluster started."""

    def options_for(**options):
        with pytest.raises(InterruptedError) as caught:
            db.local_cluster(backend="host", **options)
        return caught.value.args[0]

    def interrupt(**options):
        raise InterruptedError(options)

    monkeypatch.setattr(local, "LocalCluster", interrupt)
    monkeypatch.setattr(local, "_loopback_is_ours", False)
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if "UCX" not in k})
    return options_for


def test_options_go_to_the_plugin_or_the_cluster_and_later_workers_get_the_plugin():
    with db.local_cluster(backend="simulated", pool_limit="8 MiB", **QUICK) as cluster:
        assert type(cluster) is LocalCluster
        with pytest.raises(ValueError, match="No clients found"):
            Client.current()
        with Client(cluster) as client:
            cluster.scale(2)
            client.wait_for_workers(2)
            assert list(client.nthreads().values()) == [2, 2]
            found = [
                (w["backend"], w["pool"]["limit"]) for w in db.report(client).to_dict().values()
            ]
    assert found == [("simulated", 8 * 2**20)] * 2


def test_a_cluster_closes_though_its_status_comm_never_ends_a_read(monkeypatch):
    async def read_for_ever(cluster, comm):
        await asyncio.Event().wait()

    monkeypatch.setattr(LocalCluster, "_watch_worker_status", read_for_ever)
    cluster = db.local_cluster(backend="host", **QUICK)
    ucxx_internals.end_reading_on_close(cluster)
    cluster.close(timeout=60)
    assert cluster.status.name == "closed"


def test_options_that_are_false_reach_the_workers():
    with db.local_cluster(backend="host", rerun=False, wait_limit=False, **QUICK) as cluster:
        options = agents[cluster.workers[0].address].options
    assert (options.rerun, options.wait_limit) == (False, None)


def test_the_cluster_is_closed_if_the_plugin_cannot_start(monkeypatch):
    made = []
    monkeypatch.setattr(
        local, "LocalCluster", lambda **o: made.append(LocalCluster(**o)) or made[0]
    )
    with pytest.raises(ValueError, match="route='direct' cannot work"):
        db.local_cluster(backend="simulated", route="direct", **QUICK)
    assert made[0].status.name == "closed"


@pytest.mark.parametrize(
    "options, message", [({"route": "fast"}, "route='fast'"), ({"asynchronous": True}, "await")]
)
def test_bad_options_fail_before_anything_starts(given, options, message):
    with pytest.raises(ValueError, match=message):
        db.local_cluster(**options)


def test_the_dashboard_listens_on_loopback_and_the_callers_preload_is_kept(given):
    mine = {"preload": "my_module"}
    options = given(scheduler_kwargs=mine)
    assert options["dashboard_address"].startswith("127.0.0.1:")
    assert options["scheduler_kwargs"]["preload"] == ["my_module", local.PRELOAD]
    assert mine == {"preload": "my_module"}
    assert not any("UCX" in name for name in os.environ)


@pytest.mark.ucx
@pytest.mark.parametrize("options, devices", [({}, "lo"), ({"interface": "ib0"}, None)])
def test_ucx_is_tuned_but_the_callers_settings_stand(given, options, devices):
    os.environ["UCXPY_PROGRESS_MODE"] = "polling"
    given(protocol="ucx://", **options)
    found = {name: os.environ[name] for name in ucxx_internals.TUNING}
    assert found == ucxx_internals.TUNING | {"UCXPY_PROGRESS_MODE": "polling"}
    assert os.environ.get("UCX_NET_DEVICES") == devices


@pytest.mark.ucx
@pytest.mark.parametrize("options", [{"interface": "ib0"}, {"host": "127.0.0.1"}])
def test_a_later_cluster_does_not_inherit_the_loopback_device(given, options):
    for _ in range(2):
        given(protocol="ucx")
        assert os.environ["UCX_NET_DEVICES"] == "lo"
    given(protocol="ucx", **options)
    assert "UCX_NET_DEVICES" not in os.environ


@pytest.mark.ucx
@pytest.mark.parametrize("devices, after_a_cluster", [("lo", False), ("mlx5_0:1", True)])
def test_the_users_own_devices_stay(given, devices, after_a_cluster):
    if after_a_cluster:
        given(protocol="ucx")
    os.environ["UCX_NET_DEVICES"] = devices
    for options in ({}, {"interface": "ib0"}):
        given(protocol="ucx", **options)
        assert os.environ["UCX_NET_DEVICES"] == devices


@pytest.mark.parametrize(
    "module, options", [("distributed_ucxx", {"protocol": "ucx"}), ("dask_cuda", {})]
)
def test_a_missing_library_is_named_with_its_extra(monkeypatch, module, options):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(local, "resolve_backend", lambda name: "cuda")
    assert importlib.util.find_spec(module) is None
    with pytest.raises(ValueError, match=f"{module.replace('_', '-')}: install the extra"):
        db.local_cluster(**options)


@pytest.mark.gpu
@pytest.mark.parametrize("cards, workers", [([0], 3), ([1, 0], 2), ([2, 0], 5)])
def test_workers_are_spread_evenly_over_the_gpus(monkeypatch, cards, workers):
    from dask_devbuf._compat.dask_cuda import SharingCUDACluster

    async def start_none(self):
        pass

    # No worker starts, so the cards need not exist.
    monkeypatch.setattr(SharingCUDACluster, "_correct_state_internal", start_none)
    monkeypatch.setenv("DASK_CUDA_TEST_DISABLE_DEVICE_SPECIFIC", "1")
    options = {"device_memory_limit": None, "dashboard_address": None, "preload": "json"}
    with SharingCUDACluster(CUDA_VISIBLE_DEVICES=cards, n_workers=workers, **options) as cluster:
        del cluster.worker_spec[cards[0]]
        cluster.scale(workers)
        specs = [spec["options"] for spec in cluster.worker_spec.values()]
    load = Counter(int(spec["env"]["CUDA_VISIBLE_DEVICES"].split(",")[0]) for spec in specs)
    assert (set(load), load.total()) == (set(cards), workers)
    assert max(load.values()) - min(load.values()) <= 1
    assert specs[0]["preload"] == ["json", "dask_cuda.initialize"]


@pytest.mark.ucx
@pytest.mark.parametrize("options", [{"enable_nvlink": True}, {"host": "ucx://127.0.0.1"}])
def test_an_option_that_implies_ucx_tunes_and_guards_it(given, options):
    assert given(**options)["preload"] == [local.UCX_PRELOAD]
    assert os.environ.items() >= ucxx_internals.TUNING.items()
    # With either of these, a peer that fails can deliver wrong bytes or block its receiver.
    assert not os.environ.keys() & {"UCX_CMA_MEMORY_INVALIDATE", "UCX_MM_ERROR_HANDLING"}


@pytest.mark.ucx
def test_the_preloads_of_dasks_config_are_kept_with_their_arguments(given):
    mine = {"distributed.worker.preload": ["mine"], "distributed.worker.preload-argv": [["-v"]]}
    with dask.config.set(mine):
        options = given(protocol="ucx")
    assert options["preload"] == ["mine", local.UCX_PRELOAD]
    assert options["preload_argv"] == [["-v"], []]


@pytest.fixture
def nvml(monkeypatch):
    """The cards on the buses "a" and "b" have their second link up, and "c" has no links."""

    def state(bus, link):
        if bus == "c" or link > 1:
            raise LookupError
        return link == 1

    module = SimpleNamespace(NVMLError=LookupError, NVML_NVLINK_MAX_LINKS=4, nvmlInit=lambda: None)
    module.nvmlDeviceGetHandleByPciBusId, module.nvmlDeviceGetNvLinkState = str, state
    monkeypatch.setitem(sys.modules, "pynvml", module)


@pytest.mark.parametrize(
    ("buses", "obstacle", "warns"),
    [("ab", "tcp", True), ("ab", None, False), ("aa", "tcp", False), ("ac", "tcp", False)],
)
def test_nvlink_between_two_of_the_cards_is_missed_aloud(nvml, recwarn, buses, obstacle, warns):
    answers = {worker: (bus, obstacle) for worker, bus in enumerate(buses)}
    nvlink.warn_if_unused(SimpleNamespace(run=lambda func: answers))
    assert ["have NVLink" in str(each.message) for each in recwarn] == [True] * warns


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "protocol='ucx' can"),
        pytest.param(
            {"protocol": "ucx", "env": {"UCX_TLS": "tcp,self,cuda_copy"}},
            "add cuda_ipc to UCX_TLS",
            marks=pytest.mark.ucx,
        ),
    ],
)
def test_a_local_cluster_says_what_keeps_it_from_nvlink(monkeypatch, options, cause):
    monkeypatch.setattr(nvlink, "_count_linked", lambda buses: 2)
    with pytest.warns(RuntimeWarning, match=cause), cluster_client("cuda", n_workers=1, **options):
        pass
