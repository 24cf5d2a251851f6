"""Says what now costs a cluster the most time, and what helps."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from dask.utils import format_bytes

from dask_devbuf._monitor.figures import Status
from dask_devbuf._monitor.words import counted, ranked
from dask_devbuf._timesheet import AS_SENT, BY_DASK, OWN_ROUTE, PARTITIONS, Cause
from dask_devbuf._worker.timing.chunk_advice import DASKS_CHUNK_BYTES, QUICK_SECONDS, advised_chunk
from dask_devbuf._worker.timing.pace import RECENT_SECONDS

#: A cause is named from this share of the workers' busy time, once it has cost one of them so long.
LEAST_SHARE = 0.25
LEAST_SECONDS = 1.0

TITLES = {
    Cause.WAITING: "waiting for memory",
    Cause.SPILLING: "spilling",
    Cause.STAGED: "staged transfers",
    Cause.HOST_STEPS: "steps on the host",
    Cause.UNFUSED: "steps not compiled",
    Cause.SMALL_CHUNKS: "chunks too small",
}


class Verdict(NamedTuple):
    cause: Cause
    share: float
    finding: str
    fix: str

    def __str__(self) -> str:
        return f"{self.finding} {self.fix}"


class _Case(NamedTuple):
    #: The cause's costliest step, reason or kind. Those that had no room for a name have none.
    name: str
    #: The worker whom the cause has cost the most, and all of them.
    worst: Status
    statuses: Sequence[Status]


def judge(
    statuses: Sequence[Status], total: Status, names: Mapping[str, str], *, any_silent: bool
) -> Verdict | None:
    """*total* is the sum of *statuses*, and *names* has the short form of each one's name."""
    timed = [status for status in statuses if "recent" in status]
    busy = total["recent"]["busy_seconds"]
    for name, seconds in ranked(total["recent"]["cost_seconds"]):
        if not seconds or seconds < LEAST_SHARE * busy:
            break
        # A fetch from a silent worker goes on and on, which says nothing of its route.
        if name not in TITLES or (any_silent and name == Cause.STAGED):
            continue
        own = [status["recent"]["cost_seconds"].get(name, 0) for status in timed]
        if (most := max(own)) >= LEAST_SECONDS:
            cause, worst = Cause(name), timed[own.index(most)]
            where = f", most of it on worker {names[worst['name']]}"
            is_one = len(timed) > 1 and most > 2 / 3 * seconds
            finding = (
                f"{TITLES[cause].capitalize()} took {seconds / busy:.0%} of the workers' busy time "
                f"in the last {RECENT_SECONDS} s{where if is_one else ''}."
            )
            costliest = ranked(total["recent"]["costliest"][cause])
            fix = _FIXES[cause](_Case(costliest[0][0] if costliest else "", worst, statuses))
            return Verdict(cause, seconds / busy, finding, fix)
    return None


def _enlarge_pool(case: _Case) -> str:
    """An automatic pool already has about all the memory that it safely can."""
    if not case.worst["pool_is_automatic"]:
        return "raise pool_limit"
    if case.worst["backend"] == "cuda":
        return "give each worker more GPU memory"
    return "raise the workers' memory_limit"


def _for_waiting(case: _Case) -> str:
    limit = format_bytes(case.worst["pool"]["limit"])
    return (
        f"The tasks do not fit side by side in a pool of {limit}: {_enlarge_pool(case)}, or make "
        "each task hold less, as with smaller chunks."
    )


def _for_spilling(case: _Case) -> str:
    less = "persist less, release what you no longer need, add workers"
    if case.name == BY_DASK:
        return (
            f"Dask itself is moving results between host memory and disk: {less}, or raise the "
            "workers' memory_limit."
        )
    return f"The results do not fit in the pools: {less}, or {_enlarge_pool(case)}."


def _for_staged(case: _Case) -> str:
    staged = [status for status in case.statuses if status["route"] == "staged"]
    if staged and case.name in (OWN_ROUTE, AS_SENT):
        example = case.worst if case.worst["route"] == "staged" else staged[0]
        reason = example["route_reason"]
        if "route='staged'" in reason:
            fix = "Leave that option out, so that the route is direct wherever it can be."
        elif "protocol='ucx' can" in reason:
            fix = "Start the cluster with that protocol."
        else:
            fix = "Run dask devbuf doctor on such a worker's machine to see what UCX lacks."
        return f"The route is staged on {counted(len(staged), 'worker')} ({reason}). {fix}"
    if case.name == AS_SENT:
        return (
            "The route is direct, but this data was spilled or staged on its sender, or a direct "
            "transfer from there has failed. If the senders spill, persist less or "
            f"{_enlarge_pool(case)}; otherwise read the routes' reasons in the report, and the "
            "workers' logs."
        )
    return (
        "The route is direct, but the receivers' pools had no room, so the data came through the "
        f"host: persist less, use smaller chunks, or {_enlarge_pool(case)}."
    )


def _for_host_steps(case: _Case) -> str:
    which = f"The costliest is {case.name}, which" if case.name else "They are steps that"
    return (
        f"{which} the device refuses, so the chunks go to the host and back. The workers' logs "
        "say why. Use a call or a dtype that the device has, or call dask_devbuf.array.to_host "
        "once, before such steps."
    )


#: The remedy for the first pattern that is found in the reason.
_UNFUSED_FIXES = {
    "^unknown step": (
        "Give that function to dask_devbuf.array.elementwise or, if it reads neighbouring cells, "
        "to stencil."
    ),
    "dtype float16$": "If memory allows, cast the array once, with astype('float32').",
    "dtype [<>]": "Cast the array once to this machine's byte order, with astype.",
    r"np\.seterr": "Nothing is compiled while floating-point errors raise: leave them as warnings.",
    "failed to compile": "The workers' logs have the error.",
    "too many (steps|operands)": "Split the computation into smaller functions or expressions.",
    "random numbers": "Draw them beforehand, and pass them as an array.",
    "^(elementwise|stencil): .*branch": "Write the branch with numpy.where.",
    "^(elementwise|stencil): (function|attribute|indexing|these arguments)": (
        "If you can, write that part with NumPy's operators and the ufuncs that the manual's page "
        "on kernels lists."
    ),
}


def _for_unfused(case: _Case) -> str:
    if not (reason := case.name):
        return "There are too many reasons to name one: see the report's table of them."
    fix = next(
        (fix for pattern, fix in _UNFUSED_FIXES.items() if re.search(pattern, reason)),
        "There is no kernel for this, so it runs at the library's own speed. The manual's page on "
        "kernels lists what is compiled.",
    )
    return f"The costliest reason is: {reason}. {fix}"


def _for_small_chunks(case: _Case) -> str:
    size = advised_chunk(case.worst["backend"], case.worst["pool"]["limit"])
    fewer = "Use fewer and larger partitions, as with repartition"
    return (
        f"That went to tasks of under {QUICK_SECONDS * 1000:.0f} ms, which are mostly Dask's "
        f"overhead. {fewer if case.name == PARTITIONS else set_chunks(size)}."
    )


def set_chunks(nbytes: int) -> str:
    """How to get chunks of this size. Dask's setting is named only where it must be raised."""
    if nbytes == DASKS_CHUNK_BYTES:
        return 'Make the arrays with chunks="auto", and do not lower Dask\'s array.chunk-size'
    size = f"{nbytes >> 20} MiB" if nbytes >> 20 else f"{nbytes >> 10} KiB"
    if nbytes < DASKS_CHUNK_BYTES:
        return f'Make the arrays with chunks="{size}", which is as large as suits the pools'
    return (
        f'Make the arrays with chunks="{size}" or, if their chunks are automatic, first call '
        f'dask.config.set({{"array.chunk-size": "{size}"}})'
    )


_FIXES: dict[Cause, Callable[[_Case], str]] = {
    Cause.WAITING: _for_waiting,
    Cause.SPILLING: _for_spilling,
    Cause.STAGED: _for_staged,
    Cause.HOST_STEPS: _for_host_steps,
    Cause.UNFUSED: _for_unfused,
    Cause.SMALL_CHUNKS: _for_small_chunks,
}
