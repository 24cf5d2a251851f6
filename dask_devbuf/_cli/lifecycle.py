"""The probe and the preStop hook of a worker Pod.

Both act on the workers that listen on the given ports at ``$POD_IP``, and both go through the
scheduler. This proves that the scheduler can reach them, and spares the probe from starting UCX.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import click
import dask.config
from distributed.core import rpc
from distributed.security import Security

from dask_devbuf._cli.terminal import cause
from dask_devbuf._compat.distributed import run_on_scheduler
from dask_devbuf._deploy import pod
from dask_devbuf._monitor.silence import roll_call
from dask_devbuf._monitor.words import duration, first_few
from dask_devbuf._scheduler import handover

# The scheduler may be gone for good, as in an uninstall, and the Pod should not linger for it.
CONNECT_SECONDS = 5

#: This much of an action's timeout is reserved for saying what went wrong.
EXPLAIN_SECONDS = 2.0

#: An action takes the scheduler, the workers' addresses, and its timeout in seconds.
Action = Callable[[rpc, list[str], float], Awaitable[None]]


def _working_seconds(seconds: float) -> float:
    return max(seconds - EXPLAIN_SECONDS, seconds / 2)


async def ready(scheduler: rpc, workers: list[str], seconds: float) -> None:
    """Raise unless all *workers* have joined the cluster and have the plugin."""
    joined = await scheduler.ncores(workers=workers)
    if missing := [worker for worker in workers if worker not in joined]:
        raise click.ClickException(f"Not registered with the scheduler: {', '.join(missing)}")

    async def has_plugin(worker: str) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(_working_seconds(seconds)):
                statuses = await scheduler.broadcast(
                    msg={"op": "devbuf_status"}, workers=[worker], on_error="ignore"
                )
                # A worker answers an op that it has no handler for with None, not with an error.
                return bool(statuses.get(worker))
        return False

    answers = await asyncio.gather(*map(has_plugin, workers))
    if missing := [worker for worker, has in zip(workers, answers, strict=True) if not has]:
        raise click.ClickException(f"No answer from the dask-devbuf plugin: {', '.join(missing)}")


async def retire(scheduler: rpc, workers: list[str], seconds: float) -> None:
    """Move the data of *workers* to the rest of the cluster and close them, or say what is lost."""
    pod.note_stopping()
    seconds = _working_seconds(seconds)
    try:
        async with asyncio.timeout(seconds):
            # If the scheduler is gone, this raises, and no later call waits for it again.
            await scheduler.ncores(workers=workers)
            await _try_on_scheduler(scheduler, handover.copy_ahead, workers)
            # Retire the workers together, or one could hand its data to another that stops too.
            await scheduler.retire_workers(workers=workers, close_workers=True)
        if not (remaining := await scheduler.ncores(workers=workers)):
            return
        problem = (
            f"Could not retire {', '.join(remaining)}: no other worker can take the data, "
            "or an actor lives there"
        )
    except TimeoutError:
        problem = f"Gave up waiting for the hand-over after {seconds:g} s"
    loss = await _try_on_scheduler(scheduler, handover.announce_loss, workers)
    with suppress(TimeoutError):
        roll = await roll_call(scheduler, EXPLAIN_SECONDS / 2)
        if silent := [f"{who} for {duration(age)}" for who, _, age, _ in roll.values() if age]:
            problem += f". Silent: {first_few(silent)}"
    raise click.ClickException(f"{problem}. {loss or 'The scheduler cannot say what is lost.'}")


async def _try_on_scheduler(scheduler: rpc, func: Callable[..., Any], workers: list[str]) -> Any:
    """Run *func* on the scheduler. If that fails, print why and return None.

    The scheduler imports *func* by name, and may run another release, lack this package or refuse
    to run functions. Dask's own retirement works all the same, so the hook must go on.
    """
    try:
        return await run_on_scheduler(scheduler, func, workers)
    except Exception as error:
        click.echo(f"The scheduler could not run {func.__name__}: {cause(error)}", err=True)
        return None


ACTIONS: dict[str, Action] = {"ready": ready, "retire": retire}


async def perform(action: Action, address: str, workers: list[str], timeout: float) -> None:
    """Run *action* against the scheduler at *address*, with a worker's credentials."""
    credentials = Security().get_connection_args("worker")
    try:
        async with (
            asyncio.timeout(timeout),
            rpc(address, timeout=CONNECT_SECONDS, connection_args=credentials) as scheduler,
        ):
            await action(scheduler, workers, timeout)
    except TimeoutError:
        raise click.ClickException(f"Gave up waiting for {address} after {timeout:g} s") from None
    except OSError as error:
        raise click.ClickException(f"Cannot reach the scheduler: {error}") from None


@click.command(help=__doc__)
@click.argument("action", type=click.Choice(list(ACTIONS)))
@click.argument("ports", type=int, nargs=-1, required=True)
@click.option("--host", envvar="POD_IP", required=True, help="The address of this Pod.")
@click.option("--protocol", required=True, help="The protocol that the workers listen with.")
@click.option("--timeout", type=float, required=True, help="Seconds to wait for the cluster.")
def main(action: str, ports: tuple[int, ...], host: str, protocol: str, timeout: float) -> None:
    address = dask.config.get("scheduler-address", None)
    if not address:
        raise click.UsageError("DASK_SCHEDULER_ADDRESS is not set")
    workers = [f"{protocol}://{host}:{port}" for port in ports]
    asyncio.run(perform(ACTIONS[action], address, workers, timeout))


if __name__ == "__main__":
    main()
