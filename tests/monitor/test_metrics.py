import sys
import urllib.request

import numpy as np
import pytest

import dask_devbuf as db
import dask_devbuf.array as dba
from dask_devbuf._worker.agent import Agent
from tests.clusters import IN_PROCESS, cluster_client
from tests.support import CUDA, MiB, count_task, eventually, values

HOSTILE = 'a"} 1\ndask_devbuf_forged{x="\\'


@pytest.fixture
def parse():
    return pytest.importorskip("prometheus_client.parser").text_string_to_metric_families


def get(client, worker):
    port = client.scheduler_info()["workers"][worker]["services"]["dashboard"]
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=30) as response:
        return response.read().decode()


def ours(families):
    return [s for family in families for s in family.samples if s.name.startswith("dask_devbuf_")]


def expected(status):
    """Every documented series but the info, by name and label."""
    pool, kernels = status["pool"], status["kernels"]
    return {
        **{("memory_bytes", kind): n for kind, n in status["memory"].items()},
        **{(f"pool_{key}_bytes",): pool[key] for key in ("limit", "in_use", "cached", "peak")},
        **{(f"pool_{key}_total",): pool[key] for key in ("requests", "recycled")},
        **{("sent_bytes_total", route): n for route, n in status["sent"].items()},
        **{("send_seconds_total", route): n for route, n in status["send_seconds"].items()},
        **{("spill_bytes_total", way): n for way, n in status["spill"].items()},
        **{("spilled_now_bytes", place): n for place, n in status["spilled_now"].items()},
        **{("cost_seconds_total", cause): n for cause, n in status["cost_seconds"].items()},
        ("busy_seconds_total",): status["busy_seconds"],
        ("longest_wait_seconds",): 0,
        ("longest_task_seconds",): 0,
        ("pool_workers",): 1,
        ("outside_pool_bytes",): status["outside_pool"],
        ("fallbacks_total",): status["fallbacks"],
        **{("reruns_total", prefix): n for prefix, n in status["reruns"].items()},
        ("kernel_tasks_total",): kernels["tasks"],
        ("kernels_compiled_total",): kernels["compiled"],
        ("compile_seconds_total",): kernels["compile_seconds"],
        **{("unfused_tasks_total", reason): n for reason, n in kernels["unfused"].items()},
    }


@pytest.mark.parametrize("backend", ["simulated", CUDA])
def test_each_workers_metrics_agree_with_the_report(backend, parse):
    with cluster_client(backend, pool_limit="8 MiB") as client:
        x = (
            dba.asarray(np.ones((2048, 1), "f8"), chunks=64) * dba.asarray(np.ones(1536))
        ).persist()
        assert values((x + x[::-1]).sum()) == 2 * x.size
        client.run(count_task, reasons=[HOSTILE], compile_seconds=0.5)

        def scraped(worker):
            samples = ours(parse(get(client, worker)))
            assert {sample.labels.pop("worker") for sample in samples} == {worker}
            return {
                (s.name.removeprefix("dask_devbuf_"), *s.labels.values()): s.value
                for s in samples
                if not s.name.endswith("_info")
            }

        def agree():
            return all(scraped(w) == expected(s) for w, s in db.report(client).to_dict().items())

        assert eventually(agree)
        found = list(map(scraped, client.nthreads()))
        assert all(series["pool_limit_bytes",] == 8 * MiB for series in found)
        for key in [
            ("sent_bytes_total", "staged"),
            ("send_seconds_total", "staged"),
            ("spill_bytes_total", "to_host"),
            ("spilled_now_bytes", "pinned"),
            ("busy_seconds_total",),
            ("kernel_tasks_total",),
            ("compile_seconds_total",),
            ("unfused_tasks_total", HOSTILE),
        ]:
            assert sum(series[key] for series in found) > 0, key


def test_workers_of_one_process_share_a_collector_until_the_last_teardown(parse):
    from prometheus_client import REGISTRY

    def listed():
        return sorted(s.labels["worker"] for s in ours(REGISTRY.collect()) if "info" in s.name)

    with cluster_client("host", **IN_PROCESS) as client:
        first, second = sorted(client.nthreads())
        assert listed() == [first, second]
        client.register_plugin(db.DevbufPlugin(backend="host", pool_limit="32 MiB"))
        assert listed() == [first, second]
        limit = REGISTRY.get_sample_value("dask_devbuf_pool_limit_bytes", {"worker": first})
        assert limit == 32 * MiB
        assert REGISTRY.get_sample_value("dask_devbuf_pool_workers", {"worker": first}) == 2

        client.run(lambda dask_worker: setattr(dask_worker, "name", HOSTILE), workers=[second])
        samples = ours(parse(get(client, second)))
        assert HOSTILE in [sample.labels.get("name") for sample in samples]
        assert "dask_devbuf_forged" not in [sample.name for sample in samples]

        client.retire_workers([first])
        assert eventually(lambda: listed() == [second])
        client.unregister_worker_plugin("devbuf")
        assert "dask_devbuf" not in get(client, second)
        assert "dask_worker" in get(client, second)


@pytest.mark.parametrize(("field", "label"), [("reruns", "prefix"), ("host_steps", "step")])
def test_reruns_and_steps_on_the_host_are_counted_by_name(parse, monkeypatch, field, label):
    status = Agent.status
    monkeypatch.setattr(Agent, "status", lambda self: status(self) | {field: {"fit": 3}})
    with cluster_client("host", n_workers=1, **IN_PROCESS) as client:
        (worker,) = client.nthreads()
        samples = ours(parse(get(client, worker)))
    found = [(s.labels, s.value) for s in samples if s.name == f"dask_devbuf_{field}_total"]
    assert found == [({"worker": worker, label: "fit"}, 3)]


def test_plugin_runs_without_prometheus_client(monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    with cluster_client("host", n_workers=1, **IN_PROCESS) as client:
        assert len(db.report(client).to_dict()) == 1
