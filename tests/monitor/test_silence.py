"""The report and the doctor, with workers that are really stopped."""

import asyncio
import os
import signal
import time
from contextlib import contextmanager

import dask
import pytest

import dask_devbuf as db
from dask_devbuf._cli import doctor_cluster
from dask_devbuf._monitor import report
from tests.clusters import IN_PROCESS, cluster_client
from tests.probes import address, ask
from tests.support import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120)]


@contextmanager
def stopped(client, *names):
    pids = [ask(client, os.getpid, on=name) for name in names]
    try:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def test_stopped_workers_share_one_wait_and_are_not_asked_again_and_again(monkeypatch):
    assert report.ANSWER_SECONDS < 10
    monkeypatch.setattr(report, "ANSWER_SECONDS", 4)
    monkeypatch.setattr(doctor_cluster, "ANSWER_SECONDS", 2)
    with cluster_client("host", n_workers=4) as client:
        scheduler, live = client.cluster.scheduler, address(client, 0)
        first, pid = address(client, 1), ask(client, os.getpid, on=1)
        with stopped(client, 1, 2, 3):
            start = time.monotonic()
            found = db.report(client)
            assert time.monotonic() - start < 2 * report.ANSWER_SECONDS
            assert list(found.to_dict()) == [live]
            assert f"{first} did not answer: it is worker 1 (pid {pid}), which has been" in str(
                found
            )
            assert str(found).count("did not answer") == 3

            calls = scheduler.rpc._pending_count
            findings = list(doctor_cluster.check_cluster(scheduler.address))
            errors = [f.detail.partition(" for ")[0] for f in findings if f.level == "error"]
            assert errors == [f"{n}: no answer in 2 s, and no heartbeat" for n in (1, 2, 3)]
            assert scheduler.rpc._pending_count == calls
            assert any(f"{first}, pid {pid}" in f.fix for f in findings if f.level == "error")
        assert eventually(lambda: len(db.report(client).to_dict()) == 4)


def test_the_report_gives_up_on_a_scheduler_that_does_not_answer(monkeypatch):
    async def stall(**message):
        await asyncio.sleep(2)

    with cluster_client("host", **IN_PROCESS) as client, monkeypatch.context() as patch:
        patch.setitem(client.cluster.scheduler.handlers, "identity", stall)
        with (
            dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}),
            pytest.raises(TimeoutError, match=f"scheduler at {client.scheduler.address} did not"),
        ):
            db.report(client)
