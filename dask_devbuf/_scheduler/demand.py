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

#: So many of the queued tasks stand for them all, of which there can be millions.
SAMPLE = 1000
#: Kubernetes stops any Pod, busy or not. So none leaves while a task has run for this long.
LONG_TASK_SECONDS = 30
#: Of a worker's host memory and of its pool, the share that stored results may count on.
STORAGE_SHARE = 0.6

#: The resources that a task asks for, as sorted pairs.
Needs = tuple[tuple[str, float], ...]


@dataclass(frozen=True)
class Group:
    name: str
    #: What each worker offers. No two groups offer the same.
    resources: Mapping[str, float]
    #: The workers of a Pod, the threads of a worker, and the most Pods.
    workers: int
    threads: int
    most: int

    def slots(self, needs: Needs) -> int:
        """How many tasks with these *needs* a Pod runs at once."""
        fitting = (self.resources.get(name, 0) // amount for name, amount in needs if amount > 0)
        return self.workers * int(min([self.threads, *fitting]))


def pods_needed(scheduler: Scheduler, groups: Sequence[Group]) -> dict[str, int]:
    """A task counts for the first group that can run it, and for the next once that is full.

    One that asks for no resource counts for the first group alone.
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
    """Enough to finish the tasks that are ready within Dask's adaptive target, or one for each."""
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
    """How many of a group's *workers* it needs for what they hold or are running."""
    if any(worker.actors or _runs_a_long_task(worker) for worker in workers):
        return len(workers)
    # The last worker may have nobody to hand over to.
    if not any(worker.has_what or worker.processing for worker in workers):
        return 0
    room = min(map(_storage, workers))
    return max(1, math.ceil(sum(worker.nbytes for worker in workers) / room))


def _runs_a_long_task(worker: WorkerState) -> bool:
    return any(seconds > LONG_TASK_SECONDS for seconds in worker.executing.values())


def _storage(worker: WorkerState) -> float:
    """Dask counts device bytes with the host's, so the pool counts as room too."""
    figures = worker.metrics.get(HEARTBEAT, {})
    pool = 0 if figures.get("backend") == "host" else figures.get("limit", 0)
    return STORAGE_SHARE * ((worker.memory_limit or math.inf) + float(pool))
