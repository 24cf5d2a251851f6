"""A worker whose plugin is still being set up is not said to lack it."""

import asyncio
import time

from distributed import Client, Scheduler, Worker

import dask_devbuf as db
from dask_devbuf._compat.first_heartbeat import is_from_joining
from dask_devbuf._monitor import report, silence
from dask_devbuf._monitor.heartbeats import read_heartbeats
from dask_devbuf._worker.agent import Agent
from tests.clusters import NO_DASHBOARD

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": NO_DASHBOARD["dashboard_address"]}


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


def test_a_worker_is_starting_until_its_plugin_runs(monkeypatch):
    start, has_begun, may_start = Agent.start, asyncio.Event(), asyncio.Event()

    async def slow_start(agent, options):
        has_begun.set()
        await may_start.wait()
        await start(agent, options)

    async def look_while(starting, scheduler, client):
        starting = asyncio.ensure_future(starting)
        await has_begun.wait()
        (state,) = scheduler.workers.values()
        await until(lambda: state.status.name == "running" and "devbuf" not in state.metrics)
        heard, said = read_heartbeats(scheduler, time.time()), str(await db.report(client))
        was_joining = is_from_joining(state.metrics)
        may_start.set()
        await starting
        has_begun.clear()
        may_start.clear()
        assert (heard.starting, heard.without_plugin) == (1, 0)
        assert said == f"{state.address} is starting"
        await until(lambda: "devbuf" in state.metrics)
        assert not is_from_joining(state.metrics)
        return was_joining

    async def join_and_register_again():
        plugin = db.DevbufPlugin(backend="host")
        async with (
            Scheduler(port=0, dashboard=False, **LOOPBACK) as scheduler,
            Client(scheduler.address, asynchronous=True, set_as_default=False) as client,
        ):
            await client.register_plugin(plugin)
            worker = Worker(scheduler.address, nthreads=1, **LOOPBACK)
            try:
                assert await look_while(worker, scheduler, client)
                monkeypatch.setattr(report, "ANSWER_SECONDS", 60)
                assert not await look_while(client.register_plugin(plugin), scheduler, client)
            finally:
                may_start.set()
                await worker.close()

    monkeypatch.setattr(silence, "silent_after", lambda workers: 60)
    monkeypatch.setattr(Agent, "start", slow_start)
    monkeypatch.setattr(report, "ANSWER_SECONDS", 0.2)
    asyncio.run(join_and_register_again())
