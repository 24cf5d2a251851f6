import asyncio
import json
import subprocess
import sys

import pytest
from distributed import Client, LocalCluster
from distributed.protocol.pickle import dumps

import dask_devbuf as db
from dask_devbuf._monitor.report import Report, _make_question
from dask_devbuf._monitor.silence import REMEDY, WHY_SILENT
from dask_devbuf._worker import agent
from tests.clusters import IN_PROCESS, cluster_client, on_clusters
from tests.monitor.recorded import as_first_release
from tests.support import MiB

pytestmark = on_clusters("simulated", n_workers=1, pool_limit="32 MiB")


@pytest.fixture
def status(client):
    return next(iter(db.report(client).to_dict().values()))


def test_dict_has_the_documented_fields_in_plain_types(client, status):
    workers = db.report(client).to_dict()
    assert workers.keys() == client.nthreads().keys()
    assert json.loads(json.dumps(workers)) == workers
    assert {key: set(value) for key, value in status.items() if isinstance(value, dict)} == {
        "memory": {"host", "device", "zero_copy"},
        "pool": {"limit", "in_use", "cached", "peak", "requests", "recycled"},
        "sent": {"direct", "staged"},
        "send_seconds": {"direct", "staged"},
        "spill": {"to_host", "to_device"},
        "spilled_now": {"pinned", "host", "disk"},
        "waiting": {"tasks", "longest_seconds", "holders"},
        "cost_seconds": {"waiting", "spilling", "staged", "host_steps", "unfused", "small_chunks"},
        "recent": {"busy_seconds", "cost_seconds", "costliest"},
        "longest_task": {"prefix", "seconds"},
        "rates": {"direct", "staged", "spill", "restore"},
        "host_steps": set(),
        "reruns": set(),
        "kernels": {"tasks", "compiled", "compile_seconds", "unfused"},
    }
    assert status.keys() >= {"name", "device", "route", "route_reason", "fallbacks"}
    assert (status["backend"], status["pool"]["limit"]) == ("simulated", 32 * MiB)


def test_report_is_a_snapshot(client):
    before = db.report(client)
    before.to_dict().popitem()[1]["pool"].clear()
    held = client.submit(db.DeviceBuffer, 4 * MiB, pure=False)
    assert held.exception() is None
    for old, new in zip(
        before.to_dict().values(), db.report(client).to_dict().values(), strict=True
    ):
        assert new["pool"]["in_use"] - old["pool"]["in_use"] == 4 * MiB
        assert new["memory"]["device"] == new["pool"]["in_use"] + new["pool"]["cached"]


def test_table_is_aligned_and_in_natural_order(status):
    names = ["gpu-10", "gpu-2", "gpu-1"]
    *rows, note = str(Report({f"tcp://{n}": status | {"name": n} for n in names})).splitlines()
    assert [row.split()[0] for row in rows] == ["worker", "gpu-1", "gpu-2", "gpu-10"]
    assert len(set(map(len, rows))) == 1
    assert "32.00 MiB" in rows[1]
    assert note == f"{status['route']}: {status['route_reason']}"


def test_hostile_text_steers_neither_terminal_nor_page(status):
    text = "\x1b[2J<script>\n"
    report = Report({"a": status | {"name": text, "route_reason": text}, text: None})
    assert "\x1b" not in str(report)
    assert len(str(report).splitlines()) == 4
    assert "<script" not in report._repr_html_()
    assert report._repr_html_().count("&lt;script&gt;") == 3
    assert report.to_dict()["a"]["name"] == text


def with_kernels(status, name, tasks=0, compiled=0, seconds=0.0, unfused=()):
    kernels = {"tasks": tasks, "compiled": compiled, "compile_seconds": seconds}
    return status | {"name": name, "kernels": kernels | {"unfused": dict(unfused)}}


def test_kernels_are_listed_by_worker_and_reasons_for_the_cluster(status):
    answers = {
        "a": with_kernels(status, "a", 1200, 3, 0.25, {"small chunks": 4, "dtype float16": 5}),
        "b": with_kernels(status, "b", unfused={"small chunks": 2}),
    }
    _, kernels, reasons = str(Report(answers)).split("\n\n")
    assert kernels.splitlines() == [
        "worker  tasks with a kernel  compiled  compile time",
        "a                     1,200         3        0.25 s",
        "b                         0         0        0.00 s",
    ]
    assert reasons.splitlines() == [
        "a step ran unfused because of  tasks",
        "small chunks                       6",
        "dtype float16                      5",
    ]
    assert Report(answers)._repr_html_().count("<table") == 3
    assert "kernel" not in str(Report({"c": with_kernels(status, "c")}))


def test_only_the_commonest_reasons_are_printed(status):
    unfused = {f"unknown step f{n}": n for n in range(1, 14)}
    report = Report({"a": with_kernels(status, "a", unfused=unfused)})
    *_, last_shown, note = str(report).splitlines()
    assert last_shown.startswith("unknown step f4 ")
    assert note == "and 3 more: see to_dict()"
    assert report.to_dict()["a"]["kernels"]["unfused"] == unfused


def test_a_reason_stays_text(status):
    report = Report({"a": with_kernels(status, "a", unfused={"step \x1b[2J<lambda>\n": 1})})
    assert str(report).splitlines()[-1].startswith(r"step \x1b[2J<lambda>\n ")
    assert "&lt;lambda&gt;" in report._repr_html_()


def test_notes_name_fallbacks_and_absent_workers(status):
    answers = {"a": status | {"fallbacks": 3}, "b": None, "c": OSError(), "d": ImportError()}
    assert list(Report(answers).to_dict()) == ["a"]
    assert str(Report(answers)).splitlines()[2:] == [
        f"c did not answer. {WHY_SILENT} {REMEDY}",
        f"staged: {status['route_reason']}",
        "3 direct transfers fell back to the staged route",
        "b does not have the plugin",
        "d does not have the plugin",
    ]
    assert "no workers" in str(Report({}))


def test_a_worker_on_an_older_release_counts_as_one_without_the_plugin(status):
    report = Report({"new": status, "old": as_first_release(status)})
    assert list(report.to_dict()) == ["new"]
    assert str(report) == str(Report({"new": status, "old": None}))
    assert "old does not have the plugin" in report._repr_html_()


def test_reruns_are_added_up_by_prefix_in_a_note(status):
    assert "ran again" not in str(Report({"a": status}))
    counts = {"a": {"fit": 1, "<lambda>": 2}, "b": {"fit": 1200}}
    report = Report({name: status | {"reruns": n} for name, n in counts.items()})
    note = "tasks that ran again after a deadlock over memory: fit (1,201), <lambda> (2)"
    assert note in str(report).splitlines()
    assert "&lt;lambda&gt; (2)" in report._repr_html_()


def test_only_the_commonest_reruns_are_printed(status):
    report = Report({"a": status | {"reruns": {f"f{n}": n for n in range(1, 8)}}})
    assert "f4 (4), f3 (3), and 2 more: see to_dict()" in str(report)


def test_error_on_a_worker_is_not_taken_for_a_missing_plugin(monkeypatch):
    monkeypatch.setattr(agent.Agent, "status", lambda self: 1 / 0)
    with cluster_client("host", **IN_PROCESS) as client, pytest.raises(ZeroDivisionError):
        db.report(client)


def test_report_refuses_a_cluster_for_a_client(client):
    with pytest.raises(TypeError, match=r"takes a distributed\.Client, got LocalCluster"):
        db.report(client.cluster)


def test_asynchronous_client_awaits_the_report():
    async def ask():
        options = {"n_workers": 1, "dashboard_address": "127.0.0.1:0", **IN_PROCESS}
        async with (
            LocalCluster(asynchronous=True, **options) as cluster,
            Client(cluster, asynchronous=True, set_as_default=False) as client,
        ):
            return await db.report(client)

    assert "does not have the plugin" in str(asyncio.run(ask()))


def test_a_scheduler_that_runs_no_functions_still_gives_a_report():
    blocked = {"distributed.scheduler.blocked-handlers": ["run_function"]}
    with cluster_client("host", config=blocked, **IN_PROCESS) as client:
        assert len(db.report(client).to_dict()) == 2


def test_the_question_needs_no_module_of_ours():
    program = """
import pickle, sys, types
sys.modules["dask_devbuf"] = None
ask = pickle.load(sys.stdin.buffer)
for handlers in {"devbuf_status": lambda: "figures"}, {}:
    print(ask(types.SimpleNamespace(handlers=handlers)))
"""
    output = subprocess.check_output([sys.executable, "-c", program], input=dumps(_make_question()))
    assert output.split() == [b"figures", b"None"]
