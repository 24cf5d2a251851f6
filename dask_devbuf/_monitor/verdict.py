"""Says what now costs a cluster the most time, and what helps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from dask.utils import format_bytes

from dask_devbuf._monitor.figures import Status
from dask_devbuf._monitor.words import counted, ranked, shortened
from dask_devbuf._timesheet import Cause
from dask_devbuf._worker.chunk_advice import QUICK_SECONDS, advised_chunk
from dask_devbuf._worker.pace import RECENT_SECONDS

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


def judge(statuses: Sequence[Status], total: Status, *, any_silent: bool) -> Verdict | None:
    """*total* is the sum of *statuses*."""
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
            where = f", most of it on worker {shortened(worst['name'])}"
            is_one = len(timed) > 1 and most > 2 / 3 * seconds
            finding = (
                f"{TITLES[cause].capitalize()} took {seconds / busy:.0%} of the workers' busy time "
                f"in the last {RECENT_SECONDS} s{where if is_one else ''}."
            )
            return Verdict(cause, seconds / busy, finding, _FIXES[cause](statuses, total, worst))
    return None


def _for_waiting(statuses: Sequence[Status], total: Status, worst: Status) -> str:
    return (
        f"The tasks do not fit side by side in a pool of {format_bytes(worst['pool']['limit'])}: "
        "use smaller chunks or fewer threads per worker, or raise pool_limit."
    )


def _for_spilling(statuses: Sequence[Status], total: Status, worst: Status) -> str:
    if worst["spill"]["to_host"] or worst["spill"]["to_device"]:
        return (
            "The results do not fit in the pools: persist less, release what you no longer need, "
            "add workers, or raise pool_limit."
        )
    return (
        "Dask itself is moving results between host memory and disk: persist less, release what "
        "you no longer need, add workers, or raise the workers' memory_limit."
    )


def _for_staged(statuses: Sequence[Status], total: Status, worst: Status) -> str:
    if staged := [status for status in statuses if status["route"] == "staged"]:
        reason = next((s["route_reason"] for s in (worst, *staged) if _has_reason(s)), "unknown")
        return (
            f"The route is staged on {counted(len(staged), 'worker')} ({reason}). A transfer is "
            "direct if both ends have route='auto' and, on a GPU, protocol='ucx'."
        )
    if total["fallbacks"] or any(total["spill"].values()):
        return (
            "The route is direct, but data goes through the host when it has been spilled, or "
            "when the receiver's pool is full: persist less, or raise pool_limit. If the pools "
            "have room, the workers' logs say which direct transfer failed."
        )
    return (
        "The route is direct, but these buffers were staged before they were sent, or their "
        "receiver could not prove the route: see the reasons in the report."
    )


def _has_reason(status: Status) -> bool:
    return status["route"] == "staged" and "route_reason" in status


def _costliest(total: Status, cause: Cause) -> str:
    return next((name for name, _ in ranked(total["recent"][cause])), "one of very many")


def _for_host_steps(statuses: Sequence[Status], total: Status, worst: Status) -> str:
    return (
        f"The costliest is {_costliest(total, Cause.HOST_STEPS)}, which the device refuses, so its "
        "chunks go to the host and back. The workers' logs say why. Use a call or a dtype that "
        "the device has, or call dask_devbuf.array.to_host once, before such steps."
    )


def _for_unfused(statuses: Sequence[Status], total: Status, worst: Status) -> str:
    reason = _costliest(total, Cause.UNFUSED)
    if reason.startswith("unknown step"):
        fix = (
            "If that is a function of yours on cells or their neighbours, give it to "
            "dask_devbuf.array.elementwise or stencil. Otherwise this is the step's own work."
        )
    elif reason.startswith(("elementwise:", "stencil:")):
        fix = "Write the function with NumPy's operators and ufuncs, and numpy.where for a branch."
    elif reason.startswith("dtype"):
        fix = "Cast the array once, with astype, to a type that has kernels, such as float32."
    else:
        fix = "docs/kernels.md says what is compiled, and what this reason means."
    return f"The costliest reason is: {reason}. {fix}"


def _for_small_chunks(statuses: Sequence[Status], total: Status, worst: Status) -> str:
    size = f"{advised_chunk(worst['backend'], worst['pool']['limit']) // 2**20} MiB"
    return (
        f"That went to tasks of under {QUICK_SECONDS * 1000:.0f} ms, which are mostly Dask's "
        f"overhead. {set_chunks(size)}."
    )


def set_chunks(size: str) -> str:
    return (
        f'Before you make the arrays, call dask.config.set({{"array.chunk-size": "{size}"}}), '
        f'or pass chunks="{size}"'
    )


#: Each takes all the statuses, their sum, and that of the worker whom the cause has cost the most.
_FIXES: dict[Cause, Callable[[Sequence[Status], Status, Status], str]] = {
    Cause.WAITING: _for_waiting,
    Cause.SPILLING: _for_spilling,
    Cause.STAGED: _for_staged,
    Cause.HOST_STEPS: _for_host_steps,
    Cause.UNFUSED: _for_unfused,
    Cause.SMALL_CHUNKS: _for_small_chunks,
}
