"""The one list of figures behind the report, the page and the metrics, and how they add up."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

from dask_devbuf._timesheet import Cause

#: One worker's part of the report, as `Agent.status` gives it, or the sum of several.
Status = Mapping[str, Any]


class Figure(NamedTuple):
    #: The keys that lead to the figure in a status.
    path: tuple[str, ...]
    #: The Prometheus name, which ends in ``_total`` for a counter. Prometheus derives rates itself.
    metric: str | None = None
    help: str = ""
    #: If the figure is a mapping, the Prometheus label whose values are its keys.
    label: str | None = None
    #: The workers of one process share a pool and all give the same value, so it counts once.
    is_per_pool: bool = False
    merge: Callable[[Iterable[float]], float] = sum

    def of(self, status: Status) -> Any:
        found: Any = status
        for key in self.path:
            if (found := found.get(key)) is None:
                break
        return found


def _of_worker(path: str, metric: str, help: str, label: str | None = None) -> Figure:
    return Figure(tuple(path.split(".")), metric, help, label)


def _of_pool(path: str, metric: str, help: str, label: str | None = None) -> Figure:
    return _of_worker(path, metric, help, label)._replace(is_per_pool=True)


FIGURES = (
    # The metric has all three kinds of memory, but only "host" is per worker and not per pool.
    _of_worker("memory", "memory_bytes", "Memory that the plugin holds", "kind"),
    Figure(("memory", "device"), is_per_pool=True),
    Figure(("memory", "zero_copy"), is_per_pool=True),
    _of_pool("pool.limit", "pool_limit_bytes", "The most that the pool may hold"),
    _of_pool("pool.in_use", "pool_in_use_bytes", "Pool memory that is in use"),
    _of_pool("pool.cached", "pool_cached_bytes", "Pool memory that waits for reuse"),
    _of_pool("pool.peak", "pool_peak_bytes", "The pool's highest use so far"),
    _of_pool("pool.requests", "pool_requests_total", "Blocks asked of the pool"),
    _of_pool("pool.recycled", "pool_recycled_total", "Requests met by a cached block"),
    _of_pool("pool_workers", "pool_workers", "The workers that share the pool"),
    # Dask already publishes a metric for the process's memory.
    Figure(("process_memory",), is_per_pool=True),
    _of_worker("outside_pool", "outside_pool_bytes", "Results that are in ordinary host memory"),
    _of_worker("spilled_now", "spilled_now_bytes", "Results that are spilled now", "place"),
    _of_worker(
        "spill", "spill_bytes_total", "Results moved out of the pool, and back", "direction"
    ),
    _of_worker("waiting.tasks", "waiting_tasks", "Tasks that wait for memory now", "prefix"),
    _of_pool("waiting.holders", "held_bytes", "What holds the pool while others wait", "holder"),
    Figure(
        ("waiting", "longest_seconds"),
        "longest_wait_seconds",
        "The longest of the present waits for memory",
        merge=max,
    ),
    Figure(
        ("longest_task", "seconds"),
        "longest_task_seconds",
        "For how long the oldest running task has run",
        merge=max,
    ),
    _of_worker("sent", "sent_bytes_total", "Array data that the worker has sent", "route"),
    _of_worker("send_seconds", "send_seconds_total", "Time spent in those transfers", "route"),
    _of_worker("fallbacks", "fallbacks_total", "Direct fetches that were staged instead"),
    _of_worker("host_steps", "host_steps_total", "Refused steps that ran on the host", "step"),
    _of_worker("reruns", "reruns_total", "Tasks run again after a deadlock over memory", "prefix"),
    _of_worker("kernels.tasks", "kernel_tasks_total", "Tasks that ran a compiled kernel"),
    _of_worker("kernels.compiled", "kernels_compiled_total", "Kernels that were compiled"),
    _of_worker("kernels.compile_seconds", "compile_seconds_total", "Time spent compiling"),
    _of_worker("kernels.unfused", "unfused_tasks_total", "Tasks with an unfused step", "reason"),
    _of_worker("busy_seconds", "busy_seconds_total", "Time with a task or a fetch under way"),
    _of_worker(
        "cost_seconds", "cost_seconds_total", "The parts of that with a known cause", "cause"
    ),
    Figure(("recent", "busy_seconds")),
    Figure(("recent", "cost_seconds"), label="cause"),
    *(Figure(("recent", "costliest", cause.value), label="name") for cause in Cause),
    Figure(("rates",), label="flow"),
)
#: These keys describe the present moment, so they are dropped from a silent worker's status.
MOMENTARY = ("waiting", "recent", "rates", "paused", "longest_task")
_NOT_FIGURES = "name backend device route route_reason pool_id pool_is_automatic chunk_advice"
_KEYS = {*_NOT_FIGURES.split(), *(figure.path[0] for figure in FIGURES)}


def is_status(answer: object) -> TypeGuard[dict[str, Any]]:
    """Whether a worker's *answer* or heartbeat has every key that this release reads.

    A worker on an older release lacks some, and is treated as a worker without the plugin.
    """
    return isinstance(answer, dict) and answer.keys() >= _KEYS


def _one_for_each_pool(statuses: Iterable[Status]) -> list[Status]:
    pools: dict[str, Status] = {}
    for status in statuses:
        pool = status["pool_id"]
        # Prefer a worker that waits. The others' heartbeats may be older, and name no holders.
        if pool not in pools or status.get("waiting", {}).get("tasks"):
            pools[pool] = status
    return list(pools.values())


def add_up(statuses: Sequence[Status], beside: Sequence[Status] = ()) -> dict[str, Any]:
    """Add up every figure over *statuses*, of which those of silent workers lack some.

    A shared pool counts once, and not at all if a status in *beside* has the same pool.
    """
    pools = _one_for_each_pool([*beside, *statuses])[len(_one_for_each_pool(beside)) :]
    total: dict[str, Any] = {}
    for figure in FIGURES:
        found = map(figure.of, pools if figure.is_per_pool else statuses)
        values = [value for value in found if value is not None]
        *parents, key = figure.path
        place = total
        for parent in parents:
            place = place.setdefault(parent, {})
        place[key] = _add_by_key(values) if figure.label else figure.merge(values or [0])
    return total


def _add_by_key(mappings: Iterable[Mapping[str, float]]) -> dict[str, float]:
    total: dict[str, float] = {}
    for mapping in mappings:
        for key, value in mapping.items():
            total[key] = total.get(key, 0) + value
    return total
