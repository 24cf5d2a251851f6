"""Peers that come and go over UCX. Without our guards and settings, they take others along."""

import asyncio
import os
import random
import subprocess
import sys
from contextlib import suppress

import pytest
from distributed.comm import connect, listen

from dask_devbuf._compat.ucx_guards import guard_connections
from dask_devbuf._compat.ucxx import TUNING

pytestmark = [pytest.mark.ucx, pytest.mark.slow]

ANY_PORT = "ucx://127.0.0.1:0"
ROUNDS = 40
KILLS = 8
SENDER = """
import asyncio, sys, ucxx

async def send():
    endpoint, frame = await ucxx.create_endpoint("127.0.0.1", int(sys.argv[1])), bytes(2**25)
    while True:
        await endpoint.send(frame)

asyncio.run(send())
"""


async def echo(comm):
    with suppress(OSError):
        await comm.write(await comm.read())
    comm.abort()


async def is_served(address):
    with suppress(OSError):
        comm = await connect(address, timeout=5)
        try:
            await comm.write("hello")
            return await comm.read() == "hello"
        finally:
            comm.abort()
    return False


async def connections_are_given_up(address, pause):
    for _ in range(ROUNDS):
        attempts = [asyncio.create_task(is_served(address)) for _ in range(3)]
        await pause()
        for attempt in attempts:
            attempt.cancel()
        await asyncio.wait(attempts)


async def listeners_stop_while_peers_connect(address, pause):
    for _ in range(ROUNDS):
        listener = await listen(ANY_PORT, echo)
        stopped = listener.contact_address
        attempts = [asyncio.create_task(is_served(stopped)) for _ in range(3)]
        await pause()
        listener.stop()
        await asyncio.wait(attempts)
    assert not await is_served(stopped)

    unused = await listen(ANY_PORT, echo)
    unused.stop()
    successor = await listen(unused.contact_address, echo)
    assert await is_served(successor.contact_address)


async def senders_are_killed_as_they_write(address, pause):
    import ucxx

    async def receive(endpoint):
        frame = bytearray(2**25)
        with suppress(ucxx.exceptions.UCXError):
            while True:
                await endpoint.recv(frame)
                arrived.set()

    listener = ucxx.create_listener(receive)
    for _ in range(KILLS):
        arrived = asyncio.Event()
        with subprocess.Popen([sys.executable, "-c", SENDER, str(listener.port)]) as sender:
            try:
                await asyncio.wait_for(arrived.wait(), 30)
                await pause()
            finally:
                sender.kill()
        await asyncio.sleep(0.1)


async def run(scenario):
    listener, times = await listen(ANY_PORT, echo), random.Random(0)
    guard_connections()
    await scenario(listener.contact_address, lambda: asyncio.sleep(times.random() / 200))
    print("served", await is_served(listener.contact_address), flush=True)
    os._exit(0)  # UCX's progress thread can hang a normal exit.


@pytest.mark.parametrize(
    "scenario",
    [
        connections_are_given_up,
        listeners_stop_while_peers_connect,
        senders_are_killed_as_they_write,
    ],
)
def test_the_process_goes_on_serving(scenario):
    script = f"from {__name__} import *; asyncio.run(run({scenario.__name__}))"
    environment = {**os.environ, **TUNING, "UCX_NET_DEVICES": "lo"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=100
    )
    assert "served True" in done.stdout, done.stderr[-3000:]
