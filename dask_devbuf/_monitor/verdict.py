"""Names the cause that has recently cost a cluster the most time, and suggests a remedy.

For example, a worker that was busy for 30 s and spent 20 s of that on spilling gets this verdict:

    Spilling took 67% of the workers' busy time in the last 30 s. The results do not fit in the
    pools: persist less, release what you no longer need, add workers, or raise pool_limit.
"""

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

#: A cause must take this share of all workers' busy time, and this many seconds on one worker.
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


class _Evidence(NamedTuple):
    #: The cause's costliest step, reason or kind. It is empty for costs that have no name.
    name: str
    #: The status of the worker that lost the most time to the cause.
    worst: Status
    statuses: Sequence[Status]


def judge(
    statuses: Sequence[Status], total: Status, names: Mapping[str, str], *, any_silent: bool
) -> Verdict | None:
    """Give the verdict, if any. *total* sums *statuses*, and *names* has their short names."""
    timed = [status for status in statuses if "recent" in status]
    busy = total["recent"]["busy_seconds"]
    for name, seconds in ranked(total["recent"]["cost_seconds"]):
        if not seconds or seconds < LEAST_SHARE * busy:
            break
        # A fetch from a silent worker never ends, whatever its route, so the route is not blamed.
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
            fix = _FIXES[cause](_Evidence(costliest[0][0] if costliest else "", worst, statuses))
            return Verdict(cause, seconds / busy, finding, fix)
    return None


def _enlarge_pool(evidence: _Evidence) -> str:
    """Say how to get a larger pool. An automatic one already takes all the memory that is safe."""
    if not evidence.worst["pool_is_automatic"]:
        return "raise pool_limit"
    if evidence.worst["backend"] == "cuda":
        return "give each worker more GPU memory"
    return "raise the workers' memory_limit"


def _for_waiting(evidence: _Evidence) -> str:
    limit = format_bytes(evidence.worst["pool"]["limit"])
    return (
        f"The tasks do not fit side by side in a pool of {limit}: {_enlarge_pool(evidence)}, or "
        "make each task hold less, as with smaller chunks."
    )


def _for_spilling(evidence: _Evidence) -> str:
    less = "persist less, release what you no longer need, add workers"
    if evidence.name == BY_DASK:
        return (
            f"Dask itself is moving results between host memory and disk: {less}, or raise the "
            "workers' memory_limit."
        )
    return f"The results do not fit in the pools: {less}, or {_enlarge_pool(evidence)}."


def _for_staged(evidence: _Evidence) -> str:
    staged = [status for status in evidence.statuses if status["route"] == "staged"]
    if staged and evidence.name in (OWN_ROUTE, AS_SENT):
        example = evidence.worst if evidence.worst["route"] == "staged" else staged[0]
        reason = example["route_reason"]
        if "route='staged'" in reason:
            fix = "Leave that option out, so that the route is direct wherever it can be."
        elif "protocol='ucx' can" in reason:
            fix = "Start the cluster with that protocol."
        else:
            fix = "Run dask devbuf doctor on such a worker's machine to see what UCX lacks."
        return f"The route is staged on {counted(len(staged), 'worker')} ({reason}). {fix}"
    if evidence.name == AS_SENT:
        return (
            "The route is direct, but this data was spilled or staged on its sender, or a direct "
            "transfer from there has failed. If the senders spill, persist less or "
            f"{_enlarge_pool(evidence)}; otherwise read the routes' reasons in the report, and the "
            "workers' logs."
        )
    return (
        "The route is direct, but the receivers' pools had no room, so the data came through the "
        f"host: persist less, use smaller chunks, or {_enlarge_pool(evidence)}."
    )


def _for_host_steps(evidence: _Evidence) -> str:
    which = f"The costliest is {evidence.name}, which" if evidence.name else "They are steps that"
    return (
        f"{which} the device refuses, so the chunks go to the host and back. The workers' logs "
        "say why. Use a call or a dtype that the device has, or call dask_devbuf.array.to_host "
        "once, before such steps."
    )


#: Remedies for a step that was not compiled. The first pattern that its reason matches applies.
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


def _for_unfused(evidence: _Evidence) -> str:
    if not (reason := evidence.name):
        return "There are too many reasons to name one: see the report's table of them."
    fix = next(
        (fix for pattern, fix in _UNFUSED_FIXES.items() if re.search(pattern, reason)),
        "There is no kernel for this, so it runs at the library's own speed. The manual's page on "
        "kernels lists what is compiled.",
    )
    return f"The costliest reason is: {reason}. {fix}"


def _for_small_chunks(evidence: _Evidence) -> str:
    size = advised_chunk(evidence.worst["backend"], evidence.worst["pool"]["limit"])
    fewer = "Use fewer and larger partitions, as with repartition"
    return (
        f"That went to tasks of under {QUICK_SECONDS * 1000:.0f} ms, which are mostly Dask's "
        f"overhead. {fewer if evidence.name == PARTITIONS else set_chunks(size)}."
    )


def set_chunks(nbytes: int) -> str:
    """Say how to get chunks of this size. Dask's setting is named only if it must be raised."""
    if nbytes == DASKS_CHUNK_BYTES:
        return 'Make the arrays with chunks="auto", and do not lower Dask\'s array.chunk-size'
    size = f"{nbytes >> 20} MiB" if nbytes >> 20 else f"{nbytes >> 10} KiB"
    if nbytes < DASKS_CHUNK_BYTES:
        return f'Make the arrays with chunks="{size}", which is as large as suits the pools'
    return (
        f'Make the arrays with chunks="{size}" or, if their chunks are automatic, first call '
        f'dask.config.set({{"array.chunk-size": "{size}"}})'
    )


_FIXES: dict[Cause, Callable[[_Evidence], str]] = {
    Cause.WAITING: _for_waiting,
    Cause.SPILLING: _for_spilling,
    Cause.STAGED: _for_staged,
    Cause.HOST_STEPS: _for_host_steps,
    Cause.UNFUSED: _for_unfused,
    Cause.SMALL_CHUNKS: _for_small_chunks,
}
