"""A UCX listener serves only the address that it is given, however the plugin has come in."""

import asyncio
import os
import socket
import subprocess
import sys
from contextlib import suppress
from ipaddress import ip_address

import pytest
from distributed import Client, Nanny, Scheduler, Worker
from distributed.comm import CommClosedError, connect, listen
from distributed.core import send_recv

import dask_devbuf as db
from dask_devbuf._compat import ucx_address
from dask_devbuf._compat.ucx_guards import guard_connections
from dask_devbuf._compat.ucxx import TUNING
from dask_devbuf._deploy import ucx_peers
from tests.clusters import NO_DASHBOARD
from tests.compat.test_ucx_guards import echo

pytestmark = pytest.mark.skipif(
    [name for _, name in socket.if_nameindex()] != ["lo"],
    reason="it starts listeners with no guard: run it under scripts/loopback-only",
)

GIVEN, OTHER = "127.0.0.1", "127.0.0.2"
SERVER = {"protocol": "ucx", "host": GIVEN, "dashboard_address": f"{GIVEN}:0"}
PRELOAD = "dask_devbuf.preload"
#: A preload that notes whether its worker was guarded before any plugin or set-up ran.
WITNESS = """
def dask_setup(worker):
    worker.was_held = "on_connection" in vars(worker.listener)
"""


async def greets(address):
    """Whether the listener begins Dask's handshake."""
    from distributed_ucxx.ucxx import UCXXConnector

    with suppress(CommClosedError):
        comm = await asyncio.wait_for(UCXXConnector().connect(address.partition("://")[2]), 20)
        try:
            return "python" in await comm.read()
        finally:
            comm.abort()
    return False


def takes_packets(host, port):
    with suppress(TimeoutError), socket.create_connection((host, port), timeout=0.2):
        return True
    return False


def skip_unless_filters_are_allowed():
    try:
        with socket.socket() as unused:
            ucx_address._attach_filter(unused, [])
    except PermissionError:
        pytest.skip("this kernel wants CAP_NET_ADMIN for a socket filter")


async def assert_held(*addresses):
    for address in addresses:
        assert await greets(address), address
        assert not takes_packets(OTHER, int(address.rpartition(":")[2])), address


async def listeners_with_no_filter():
    """UCX carries data only to loopback's first address, so here that is the wrong one."""
    ucx_address.SO_ATTACH_FILTER = -1
    scheduler = await Scheduler(dashboard=False, **SERVER | {"host": OTHER})
    wrong = scheduler.address.replace(OTHER, GIVEN)
    earlier = await connect(wrong)
    assert (await send_recv(earlier, op="identity"))["type"] == "Scheduler"

    guard_connections()
    assert not await greets(wrong)
    with pytest.raises(CommClosedError):
        await send_recv(earlier, op="identity")
    for host in (OTHER, GIVEN, "localhost", "0.0.0.0", ""):
        listener = await listen(f"ucx://{host}:0", echo)
        assert takes_packets(OTHER, listener.port)
        assert await greets(f"ucx://{GIVEN}:{listener.port}") == (host != OTHER), host


async def the_preload():
    scheduler = await Scheduler(dashboard=False, preload=[PRELOAD], **SERVER)
    await assert_held(scheduler.address)
    nanny = await Nanny(scheduler.address, preload=[WITNESS, PRELOAD], **SERVER)
    client = await Client(scheduler.address, asynchronous=True)
    assert all((await client.run(lambda dask_worker: dask_worker.was_held)).values())
    await assert_held(nanny.address, nanny.worker_address)


async def a_registered_plugin():
    """The scheduler and the nanny are here, and hear of the plugin only from their worker."""
    scheduler = await Scheduler(dashboard=False, **SERVER)
    nanny = await Nanny(scheduler.address, **SERVER)
    client = await Client(scheduler.address, asynchronous=True)
    assert takes_packets(OTHER, nanny.port)

    await client.register_plugin(db.DevbufPlugin(backend="host"))
    while not all(ucx_address.is_held(server.listener) for server in (scheduler, nanny)):
        await asyncio.sleep(0.05)
    await assert_held(scheduler.address, nanny.address, nanny.worker_address)
    assert await client.submit(abs, -1) == 1


def a_local_cluster():
    options = {"backend": "host", "protocol": "ucx", "n_workers": 1, "preload": WITNESS}
    cluster = db.local_cluster(**options, **NO_DASHBOARD)
    assert all(Client(cluster).run(lambda dask_worker: dask_worker.was_held).values())
    nanny = cluster.workers[0]
    cluster.sync(assert_held, cluster.scheduler_address, nanny.address, nanny.worker_address)


def run(scenario):
    """UCX starts once in a process, and its progress thread can hang a normal exit."""
    try:
        if coroutine := scenario():
            asyncio.new_event_loop().run_until_complete(coroutine)
        print("all held", flush=True)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    for nanny in Nanny._instances:
        os.kill(nanny.pid, 9)
    os._exit(0)


@pytest.mark.ucx
@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario", [listeners_with_no_filter, the_preload, a_registered_plugin, a_local_cluster]
)
def test_a_listener_serves_only_its_address(scenario):
    if scenario is not listeners_with_no_filter:
        skip_unless_filters_are_allowed()
    script = f"from {__name__} import *; run({scenario.__name__})"
    environment = {**os.environ, **TUNING, "UCX_NET_DEVICES": "lo"}
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)
    assert "all held" in done.stdout, done.stderr[-3000:]


@pytest.fixture
def listening():
    with socket.create_server(("", 0)) as listening:
        yield listening


def test_the_kernel_drops_the_packets_for_other_addresses(listening):
    skip_unless_filters_are_allowed()
    ucx_address._attach_filter(listening, [int(ip_address(f"127.0.0.{n}")) for n in (1, 3)])
    port = listening.getsockname()[1]
    assert [takes_packets(f"127.0.0.{n}", port) for n in (1, 2, 3)] == [True, False, True]


def test_with_no_filter_a_listener_on_loopback_is_bound_to_that_device(listening, monkeypatch):
    monkeypatch.setattr(ucx_address, "SO_ATTACH_FILTER", -1)
    ucx_address._drop_other_packets(listening.getsockname()[1], ucx_address.addresses_of(GIVEN))
    assert listening.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16) == b"lo\0"


def test_a_scheduler_that_cannot_be_guarded_is_named(caplog):
    local = SERVER | {"protocol": "tcp"}

    async def main():
        async with (
            Scheduler(dashboard=False, blocked_handlers=["run_function"], **local) as scheduler,
            Worker(scheduler.address, **local) as worker,
        ):
            await ucx_peers._ask(worker, scheduler.address, "run_function")
            return scheduler.address

    address = asyncio.run(main())
    assert f"{address} would answer on every address" in caplog.text
