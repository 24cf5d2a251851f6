"""How many Pods each group of workers needs, for its tasks and for the data that it holds."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import dask.config
from dask.utils import parse_timedelta
from distributed import Scheduler
from distributed.scheduler import TaskPrefix, WorkerState

from dask_devbuf._compat.distributed import workers_in_shuffles
from dask_devbuf._worker.agent import HEARTBEAT

#: There can be millions of queued tasks, so only a sample of this size is examined.
SAMPLE = 1000
#: Kubernetes may stop a busy Pod, so a group does not shrink while it runs a task this old.
LONG_TASK_SECONDS = 30
#: The share of a worker's host memory and pool that counts as room for stored results.
STORAGE_SHARE = 0.6

#: The resources that a task asks for, as sorted pairs.
Needs = tuple[tuple[str, float], ...]


@dataclass(frozen=True)
class Group:
    name: str
    #: The Dask resources of each worker. They differ between groups, and so identify the group.
    resources: Mapping[str, float]
    #: The workers per Pod, the threads per worker, and the maximum number of Pods.
    workers: int
    threads: int
    most: int

    def slots(self, needs: Needs) -> int:
        """Return how many tasks with these *needs* a Pod runs at once."""
        fitting = (self.resources.get(name, 0) // amount for name, amount in needs if amount > 0)
        return self.workers * int(min([self.threads, *fitting]))


def pods_needed(scheduler: Scheduler, groups: Sequence[Group]) -> dict[str, int]:
    """Return the number of Pods that each group needs, by the group's name.

    A task counts for the first group that can run it, and for the next once that group is full.
    A task that asks for no resource counts for the first group alone.
    """
    load = dict.fromkeys((group.name for group in groups), 0.0)
    for needs, threads in _threads_wanted(scheduler).items():
        able = [group for group in groups if group.most and group.slots(needs)]
        for group in able if needs else able[:1]:
            pods = min(threads / group.slots(needs), group.most - load[group.name])
            load[group.name] += pods
            threads = max(0, threads - pods * group.slots(needs))

    shuffling = workers_in_shuffles(scheduler)

    def needed(group: Group) -> int:
        own = [each for each in scheduler.workers.values() if each.resources == group.resources]
        kept = len(own) if any(each.address in shuffling for each in own) else _workers_kept(own)
        for_data = math.ceil(kept / group.workers)
        # Rounding must not turn a full Pod into two.
        for_tasks = math.ceil(round(load[group.name], 9))
        return min(group.most, max(for_tasks, for_data))

    return {group.name: needed(group) for group in groups}


def _threads_wanted(scheduler: Scheduler) -> dict[Needs, float]:
    """Count the threads that finish the ready tasks in Dask's target time, at most one per task."""
    target = parse_timedelta(dask.config.get("distributed.adaptive.target-duration"))
    counts: Counter[tuple[Needs, TaskPrefix]] = Counter()
    for needs, prefix, count in _ready_tasks(scheduler):
        counts[needs, prefix] += count
    threads: defaultdict[Needs, float] = defaultdict(float)
    for (needs, prefix), count in counts.items():
        threads[needs] += count * min(1, _seconds_each(prefix) / target)
    return {needs: max(1, count) for needs, count in threads.items()}


def _ready_tasks(scheduler: Scheduler) -> Iterator[tuple[Needs, TaskPrefix, int]]:
    assigned = (worker.processing for worker in scheduler.workers.values())
    for task in itertools.chain(scheduler.unrunnable, *assigned):
        # A new worker could not take a task that is bound to others.
        if task.loose_restrictions or not (task.worker_restrictions or task.host_restrictions):
            yield tuple(sorted((task.resource_restrictions or {}).items())), task.prefix, 1
    # Dask queues only tasks with no restrictions.
    sample = list(itertools.islice(scheduler.queued, SAMPLE))
    for task in sample:
        yield (), task.prefix, round(len(scheduler.queued) / len(sample))


def _seconds_each(prefix: TaskPrefix) -> float:
    if prefix.duration_average >= 0:
        return float(prefix.duration_average)
    unknown = parse_timedelta(dask.config.get("distributed.scheduler.unknown-task-duration"))
    return float(max(unknown, 2 * prefix.max_exec_time))


def _workers_kept(workers: list[WorkerState]) -> int:
    """Return how many of a group's *workers* must stay, for their data and running tasks."""
    if any(worker.actors or _runs_a_long_task(worker) for worker in workers):
        return len(workers)
    # A group goes to zero only when empty: its last worker may have nobody to take its data.
    if not any(worker.has_what or worker.processing for worker in workers):
        return 0
    room = min(map(_storage, workers))
    return max(1, math.ceil(sum(worker.nbytes for worker in workers) / room))


def _runs_a_long_task(worker: WorkerState) -> bool:
    return any(seconds > LONG_TASK_SECONDS for seconds in worker.executing.values())


def _storage(worker: WorkerState) -> float:
    """Return a worker's room for results. Dask counts device bytes too, so the pool is included."""
    figures = worker.metrics.get(HEARTBEAT, {})
    pool = 0 if figures.get("backend") == "host" else figures.get("pool", {}).get("limit", 0)
    return STORAGE_SHARE * ((worker.memory_limit or math.inf) + float(pool))
