"""How the probe and the preStop hook fail. test_processes.py runs them as the chart does."""

import asyncio
import pickle

import dask.config
import pytest
from click.testing import CliRunner
from distributed import Client, wait

from dask_devbuf._cli import lifecycle
from dask_devbuf._scheduler import handover
from tests.helm.programs import free_ports, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:dask-devbuf. .* will stop before"),
]

LOCAL = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


@pytest.fixture(scope="module")
def client():
    with Client(n_workers=1, processes=False, set_as_default=False, **LOCAL) as client:
        yield client


def invoke(action, scheduler, port, timeout=30):
    arguments = [action, "--protocol=tcp", f"--timeout={timeout}", str(port)]
    with dask.config.set({"scheduler-address": scheduler}):
        return CliRunner().invoke(lifecycle.main, arguments, env={"POD_IP": "127.0.0.1"})


def test_worker_that_has_not_registered_is_not_ready(client):
    result = invoke("ready", client.scheduler.address, *free_ports(1))
    assert result.exit_code == 1
    assert "Not registered" in result.output


def test_worker_that_has_already_left_counts_as_retired(client):
    assert invoke("retire", client.scheduler.address, *free_ports(1)).exit_code == 0


def test_last_worker_says_that_its_data_has_nowhere_to_go(client):
    future = client.scatter(123)
    result = invoke("retire", client.scheduler.address, client.cluster.workers[0].port)
    assert result.exit_code == 1
    assert "no other worker can take the data" in result.output
    assert "Lost, being scattered data or actors: 1 of int" in result.output
    assert future.result() == 123


def test_a_hand_over_that_runs_out_of_time_saves_scattered_data_and_names_the_rest(monkeypatch):
    async def stall(**message):
        await asyncio.sleep(5)

    with Client(n_workers=2, processes=False, **LOCAL) as client:
        leaving, staying = client.cluster.workers.values()
        scattered = client.scatter(123, workers=[leaving.address])
        wait(computed := client.map(abs, range(3), workers=[leaving.address]))
        client.amm.stop()
        monkeypatch.setitem(client.cluster.scheduler.handlers, "retire_workers", stall)
        result = invoke("retire", client.scheduler.address, leaving.port, timeout=3)
        assert scattered.key in staying.data and computed[0].key not in staying.data
        ((_, event),) = client.get_events("warn")
    assert result.exit_code == 1
    assert "To be computed again: 3 of abs" in result.output and "Lost" not in result.output
    assert pickle.loads(event["message"]) in result.output


def test_the_copies_that_are_made_ahead_are_not_dropped_as_spare():
    with Client(n_workers=2, processes=False, **LOCAL) as client:
        leaving, staying = client.cluster.workers.values()
        scattered = client.scatter([*range(12)], workers=[leaving.address])
        client.run_on_scheduler(handover.copy_ahead, [leaving.address])
        client.amm.run_once()
        wait_until(lambda: not leaving.data, "Dask to drop the spare copies")
        assert set(staying.data) == {future.key for future in scattered}
        assert leaving.status.name == "closing_gracefully"


def test_results_go_to_a_worker_of_the_same_backend():
    with Client(n_workers=3, processes=False, **LOCAL) as client:
        leaving, other, alike = workers = client.cluster.workers.values()
        for worker, backend in zip(workers, ("cuda", "host", "cuda"), strict=True):
            worker.metrics["devbuf"] = lambda _, backend=backend: {"backend": backend}
        known = client.cluster.scheduler.workers.values()
        wait_until(lambda: all("devbuf" in each.metrics for each in known), "heartbeats")
        wait(results := client.map(abs, range(8), workers=[leaving.address]))
        client.amm.stop()
        assert invoke("retire", client.scheduler.address, leaving.port).exit_code == 0
        assert (len(alike.data), len(other.data)) == (len(results), 0)


def test_hook_does_not_wait_out_its_timeout_for_a_scheduler_that_is_gone(monkeypatch):
    monkeypatch.setattr(lifecycle, "CONNECT_SECONDS", 0.2)
    scheduler, worker = free_ports(2)
    result = invoke("retire", f"tcp://127.0.0.1:{scheduler}", worker)
    assert result.exit_code == 1
    assert "Cannot reach the scheduler" in result.output


def test_hook_gives_up_on_a_scheduler_that_does_not_answer(client, monkeypatch):
    async def stall(**message):
        await asyncio.sleep(2)

    monkeypatch.setitem(client.cluster.scheduler.handlers, "retire_workers", stall)
    result = invoke("retire", client.scheduler.address, *free_ports(1), timeout=0.3)
    assert result.exit_code == 1
    assert "Gave up waiting" in result.output


def test_missing_scheduler_address_is_named():
    result = invoke("ready", None, *free_ports(1))
    assert result.exit_code == 2
    assert "DASK_SCHEDULER_ADDRESS" in result.output
