"""The doctor's checks of a running cluster."""

from __future__ import annotations

import asyncio
import os
import socket
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from dask.utils import format_bytes
from distributed import Client, Worker

from dask_devbuf._backends import discovery
from dask_devbuf._cli import doctor_gpus, doctor_machine
from dask_devbuf._cli.connection import connect
from dask_devbuf._cli.doctor_bandwidth import check_bandwidth
from dask_devbuf._cli.finding import Finding, error, ok, warning
from dask_devbuf._cli.terminal import cause
from dask_devbuf._compat.ucxx import is_ucx
from dask_devbuf._monitor.figures import is_status
from dask_devbuf._monitor.overview import Overview
from dask_devbuf._monitor.silence import REMEDY, Answer, ask_workers
from dask_devbuf._monitor.words import duration, first_few, name_order, short_names
from dask_devbuf._worker.agent import Agent, agents
from dask_devbuf._worker.plugin import DevbufPlugin

ANSWER_SECONDS = 10
#: Identifies a machine. Unlike the host name, it is the same in all of the machine's containers.
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
#: The versions of these must agree everywhere. GPU libraries need only agree among the workers.
SHARED = ("python", *doctor_machine.CORE)


class Facts(NamedTuple):
    """A worker's answer to the doctor."""

    #: The worker's part of the report, or None if the plugin does not run.
    status: dict[str, Any] | None
    registered: bool
    paused: bool
    versions: dict[str, str]
    process: tuple[str, int]
    #: Identifies the worker's GPU within the whole cluster.
    gpu: tuple[str, ...] | None
    gpu_bytes: int | None
    problems: list[Finding]


def check_cluster(address: str) -> Iterator[Finding]:
    try:
        client = connect(address)
    except Exception as problem:
        yield error(
            "scheduler",
            f"cannot connect to {address}: {cause(problem)}",
            "check the address and that the scheduler runs; for tls://, set the CA and the "
            "client's certificate under distributed.comm.tls in Dask's config",
        )
        return
    with client, client.as_current():
        try:
            yield from _check_connected(client, address)
        except OSError as problem:
            detail = f"lost {address} during the checks: {cause(problem)}"
            yield error("scheduler", detail, "read the scheduler's log")


def _check_connected(client: Client, address: str) -> Iterator[Finding]:
    scheduler_versions, answers = client.sync(_survey, client)
    names = {worker: answer.worker.name for worker, answer in answers.items()}
    if not names:
        fix = f"dask worker {address} --preload dask_devbuf.preload"
        yield error("scheduler", f"{address} has no workers", fix, workers=0)
        return
    count = f"{len(names)} worker{'s' * (len(names) != 1)}"
    yield ok("scheduler", f"{address}, {count}", workers=len(names))
    short = short_names(names.values())
    for worker, answer in answers.items():
        for finding in check_worker(answer):
            data = {"address": worker, "name": names[worker], **finding.data}
            yield replace(finding, detail=f"{short[names[worker]]}: {finding.detail}", data=data)

    facts = {worker: a.value for worker, a in answers.items() if isinstance(a.value, Facts)}
    by_name = {names[worker]: each for worker, each in facts.items()}
    yield from check_versions(doctor_machine.libraries(), scheduler_versions, by_name)
    yield from check_sharing(by_name)
    yield from check_backends(by_name)
    statuses = [each.status for each in facts.values() if each.status]
    any_silent = any(isinstance(answer.value, OSError) for answer in answers.values())
    yield from check_speed(Overview(statuses, any_silent=any_silent))
    ready = {
        worker: each.status for worker, each in facts.items() if each.status and not each.paused
    }
    yield from check_bandwidth(client, ready)


async def _survey(client: Client) -> tuple[dict[str, str], dict[str, Answer]]:
    """Get the scheduler's versions, and the workers' answers in the order of their names."""
    assert client.scheduler is not None
    async with asyncio.timeout(ANSWER_SECONDS):
        # The scheduler may lack this package, so ask only for what Dask itself reports.
        packages = (await client.scheduler.versions())["packages"]
    versions = {name: packages[name] for name in SHARED if packages.get(name)}
    versions["python"] = ".".join(versions["python"].split(".")[:3])
    # ask_workers has a shorter timeout of its own. This one is for a scheduler that stops.
    async with asyncio.timeout(2 * ANSWER_SECONDS):
        answers = await ask_workers(client, _facts, ANSWER_SECONDS)
    for address, answer in answers.items():
        facts = answer.value
        if isinstance(facts, Facts) and facts.status and not is_status(facts.status):
            # The worker runs an older release, so it counts as one without the plugin.
            answers[address] = answer._replace(value=facts._replace(status=None, registered=False))
    return versions, dict(sorted(answers.items(), key=lambda item: name_order(item[1].worker.name)))


async def _facts(dask_worker: Worker) -> Facts:
    agent = agents.get(dask_worker.address)
    status = agent.status() if agent else None
    registered = any(isinstance(plugin, DevbufPlugin) for plugin in dask_worker.plugins.values())
    identity = agent.device.backend.identity() if agent else None
    uses_ucx = is_ucx(dask_worker.address)

    def look() -> Facts:
        found = [
            check(needed=uses_ucx)
            for check in (doctor_machine.check_shm, doctor_machine.check_memlock)
        ]
        if agent:
            found += _check_auto_options(agent, uses_ucx=uses_ucx)
        gpu, gpu_bytes = _locate(identity) if identity else (None, None)
        return Facts(
            status=status,
            registered=registered,
            paused=dask_worker.status.name == "paused",
            versions=doctor_machine.libraries(),
            process=(socket.gethostname(), os.getpid()),
            gpu=gpu,
            gpu_bytes=gpu_bytes,
            problems=[finding for finding in found if finding.level != "ok"],
        )

    return await asyncio.to_thread(look)


def _check_auto_options(agent: Agent, *, uses_ucx: bool) -> Iterator[Finding]:
    """Warn if ``auto`` chose the host backend beside a GPU, or the staged route over UCX."""
    on_host = agent.options.backend == "auto" and agent.device.context.backend == "host"
    if on_host and (driver := discovery.find_driver()) and driver.gpus:
        fix = f"install dask-devbuf[{driver.extra}] in its environment"
        yield warning("backend", "it sees a GPU, but uses the host backend", fix)
    if uses_ucx and agent.options.route == "auto" and not agent.route.direct:
        fix = "correct that; the doctor on its machine lists UCX's transports"
        yield warning("route", f"staged over UCX: {agent.route.reason}", fix)


def _locate(identity: str) -> tuple[tuple[str, ...], int | None]:
    """Return a cluster-wide name for this process's GPU, and its memory if NVML knows it."""
    machine, first = socket.gethostname(), None
    with suppress(OSError):
        machine = BOOT_ID.read_text().strip()
    with suppress(OSError):
        if found := doctor_gpus.inventory():
            chosen, _ = doctor_gpus.select(found.gpus, os.environ.get(doctor_gpus.VISIBLE))
            first = next(iter(chosen), None)
    if first and first.alias:
        # Containers that hold different slices of a card all see the same PCI address.
        return (machine, first.uuid), first.total
    return (machine, identity), first.total if first else None


def check_worker(answer: Answer) -> Iterator[Finding]:
    facts = answer.value
    starting = warning("worker", "is still starting", "run the doctor again in a moment")
    if not isinstance(facts, Facts):
        if isinstance(facts, ImportError):
            fix = "install this version of dask-devbuf in the worker's environment"
            yield error("worker", f"cannot import the package: {facts}", fix)
        elif answer.is_starting and isinstance(facts, OSError):
            yield starting
        else:
            why = f"in {ANSWER_SECONDS} s" if isinstance(facts, TimeoutError) else f"({facts!r})"
            if answer.silent_seconds:
                why += f", and no heartbeat for {duration(answer.silent_seconds)}"
            fix = f"It is at {answer.worker.place}. {REMEDY}"
            yield error("worker", f"no answer {why}", fix, pid=answer.worker.pid)
        return
    if status := facts.status:
        limit = format_bytes(status["pool"]["limit"])
        if (sharers := status["pool_workers"]) > 1:
            limit += f" for the {sharers} workers of its process together"
        detail = f"{status['backend']} backend on {status['device']}, pool_limit {limit}, "
        yield ok("worker", f"{detail}{status['route']} ({status['route_reason']})", **status)
        if status["fallbacks"]:
            yield warning(
                "route",
                f"{status['fallbacks']} direct fetches fell back to the staged route",
                "raise pool_limit or use smaller chunks; if the pool has room, read its log",
            )
        if facts.paused:
            fix = "free host memory, or raise the worker's memory limit"
            yield warning("worker", "paused, so it starts no tasks", fix)
    elif facts.registered and not facts.paused:
        yield starting
    elif facts.registered:
        fix = "its log names the option at fault: correct that, and register the plugin again"
        yield error("worker", "the plugin failed to start, so it takes no tasks", fix)
    else:
        yield error(
            "worker",
            "does not have the plugin",
            "client.register_plugin(dask_devbuf.DevbufPlugin()), or start it with "
            "--preload dask_devbuf.preload",
        )
    yield from facts.problems


def check_versions(
    client: dict[str, str], scheduler: dict[str, str], workers: dict[str, Facts]
) -> Iterator[Finding]:
    holders: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    everyone = [("the client", client, SHARED), ("the scheduler", scheduler, SHARED)]
    compared = (*SHARED, *doctor_machine.GPU_LIBRARIES)
    for who, versions, names in (
        *everyone,
        *((f"worker {name}", facts.versions, compared) for name, facts in workers.items()),
    ):
        for name in versions.keys() & names:
            # Pickled code survives a change in Python's patch release.
            version = versions[name].rsplit(".", 1)[0] if name == "python" else versions[name]
            holders[name.partition("-cu1")[0].partition("-cuda1")[0]][version].append(who)
    mixed = {name: dict(found) for name, found in sorted(holders.items()) if len(found) > 1}
    for name, found in mixed.items():
        detail = "; ".join(f"{version} on {first_few(who)}" for version, who in found.items())
        fix = f"install one version of {name} everywhere"
        yield warning("versions", f"{name} is {detail}", fix, package=name, versions=found)
    if not mixed:
        yield ok("versions", "the client, the scheduler and the workers agree")


def check_sharing(workers: dict[str, Facts]) -> Iterator[Finding]:
    on_gpu: dict[tuple[str, ...], dict[str, Facts]] = defaultdict(dict)
    for name, facts in workers.items():
        if facts.gpu:
            on_gpu[facts.gpu][name] = facts
    fix = "give each worker a GPU of its own, with CUDA_VISIBLE_DEVICES or dask cuda worker"
    for gpu, sharers in on_gpu.items():
        # The workers of one process have one pool between them.
        pools = {f.process: f.status["pool"]["limit"] for f in sharers.values() if f.status}
        if len(pools) < 2:
            continue
        detail = f"workers {first_few(list(sharers))} are on one GPU, {gpu[-1]}"
        wanted, total = sum(pools.values()), next(iter(sharers.values())).gpu_bytes
        if total and wanted > total:
            detail += f", and their pools take {format_bytes(wanted)} of {format_bytes(total)}"
            yield error("sharing", detail, f"lower pool_limit, or {fix}", workers=list(sharers))
        else:
            yield warning("sharing", detail, fix, workers=list(sharers))


def check_backends(workers: dict[str, Facts]) -> Iterator[Finding]:
    users = defaultdict(list)
    for name, facts in workers.items():
        if facts.status:
            users[facts.status["backend"]].append(name)
    if len(users) > 1:
        detail = "; ".join(f"{backend} on {first_few(names)}" for backend, names in users.items())
        fix = "give every worker the same backend, and the libraries for it"
        yield warning("backend", f"the workers differ: {detail}", fix)


def check_speed(overview: Overview) -> Iterator[Finding]:
    if verdict := overview.verdict:
        data = {"cause": verdict.cause.value, "share": verdict.share}
        yield warning("speed", verdict.finding, verdict.fix, **data)
