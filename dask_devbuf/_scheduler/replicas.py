"""Keeps chunks that the client has sent on two workers, since no task could make them again."""

from __future__ import annotations

from collections.abc import Sequence

from dask.typing import Key
from distributed import Client, Scheduler
from distributed.active_memory_manager import (
    ActiveMemoryManagerPolicy,
    ReduceReplicas,
    Suggestion,
    SuggestionGenerator,
)

REPLICAS = 2


class KeepReplicas(ActiveMemoryManagerPolicy):
    """Takes the place of Dask's `ReduceReplicas`, which would drop the second copies at once."""

    def __init__(self, replaced: Sequence[ReduceReplicas]) -> None:
        self.keys: set[Key] = set()
        self._replaced = replaced

    def run(self) -> SuggestionGenerator:
        tasks = self.manager.scheduler.tasks
        self.keys = {key for key in self.keys if key in tasks}
        spare = {key: len(tasks[key].who_has or ()) - REPLICAS for key in self.keys}
        for key, count in spare.items():
            if count < 0:
                yield Suggestion("replicate", tasks[key])
        for policy in self._replaced:
            for suggestion in policy.run():
                if (key := suggestion.ts.key) in spare:
                    spare[key] -= 1
                if spare.get(key, 0) >= 0:
                    yield suggestion


async def _keep(keys: list[Key], dask_scheduler: Scheduler) -> None:
    manager = dask_scheduler.extensions["amm"]
    policy = next((each for each in manager.policies if isinstance(each, KeepReplicas)), None)
    if policy is None:
        stock = [each for each in manager.policies if isinstance(each, ReduceReplicas)]
        manager.policies.difference_update(stock)
        manager.add_policy(policy := KeepReplicas(stock))
    policy.keys.update(keys)
    await dask_scheduler.replicate(keys=keys, n=REPLICAS, delete=False)


def keep_replicas(client: Client, keys: list[Key]) -> None:
    """Keep *keys* on two workers from now on, if there are two, and wait for the copies."""
    client.run_on_scheduler(_keep, keys)
