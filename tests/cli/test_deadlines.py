"""No command waits for ever on a worker or a scheduler that has stopped."""

import asyncio
import os
import signal

import click
import pytest

import dask_devbuf as db
from dask_devbuf._cli import connection, demo_photo, demo_table, doctor_bandwidth, lifecycle, watch
from tests.support import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120)]


@pytest.fixture(autouse=True)
def frequent_roll_calls(monkeypatch):
    monkeypatch.setattr(watch, "ROLL_CALL_SECONDS", 0.1)


@pytest.fixture
def stop(client, monkeypatch):
    """Stops a worker until the test ends, and gives its address and pid."""
    monkeypatch.setattr(watch, "DEADLINE_SECONDS", 3)
    address, pid = min(client.run(os.getpid).items())

    def stop():
        os.kill(pid, signal.SIGSTOP)
        return address, pid

    yield stop
    os.kill(pid, signal.SIGCONT)
    assert eventually(lambda: len(db.report(client).to_dict()) == 2)


def test_each_command_names_a_worker_that_stops(run, client, stop, monkeypatch):
    scheduler, standardise, stopped = client.scheduler.address, demo_table.standardise, []
    monkeypatch.setattr(demo_table.GeneratedTable, "shape", (300, 200))
    monkeypatch.setattr(
        demo_table, "standardise", lambda x: stopped.extend(stop()) or standardise(x)
    )
    monkeypatch.setattr(demo_photo, "load_photo", lambda: None)

    statuses = db.report(client).to_dict()

    # It stops in the middle of the first job, and so before the second.
    for flags in ((), ("--sample", "photo")):
        result = run("demo", "--scheduler", scheduler, *flags)
        address, pid = stopped
        assert result.exit_code == 1
        (line,) = result.stderr.splitlines()
        assert f"({address}, pid {pid}) has been silent for" in line

    monkeypatch.setattr(doctor_bandwidth, "START_SECONDS", 0.1)
    with client.as_current():
        (finding,) = doctor_bandwidth.check_bandwidth(client, statuses)
    assert finding.level == "error" and f"({address}, pid {pid})" in finding.detail

    workers = list(client.nthreads())
    with pytest.raises(click.ClickException, match=f"No answer from the .* plugin: {address}$"):
        asyncio.run(lifecycle.perform(lifecycle.ready, scheduler, workers, 3))


def test_a_call_ends_when_the_scheduler_stops_answering(bare, monkeypatch):
    async def stall(**message):
        await asyncio.sleep(3)

    monkeypatch.setattr(watch, "DEADLINE_SECONDS", 0.2)
    with connection.connect(bare.scheduler.address) as client, monkeypatch.context() as patch:
        patch.setitem(bare.cluster.scheduler.handlers, "identity", stall)
        with pytest.raises(TimeoutError, match=f"scheduler at {bare.scheduler.address} did not"):
            client.sync(asyncio.sleep, 60)


def test_a_slow_call_on_a_healthy_cluster_has_no_deadline(bare, monkeypatch):
    monkeypatch.setattr(watch, "ROLL_CALL_SECONDS", 0.01)
    with connection.connect(bare.scheduler.address) as client:
        client.needs_all_workers = True
        assert client.sync(asyncio.sleep, 0.3, result="done") == "done"
