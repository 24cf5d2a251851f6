"""The workers' ``kernels`` figures, added up."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from dask_devbuf._monitor.figures import Status, add_up
from dask_devbuf._monitor.words import counted, ranked


@dataclass(frozen=True)
class KernelCounts:
    tasks: int = 0
    compiled: int = 0
    compile_seconds: float = 0.0
    #: For each reason, the number of tasks in which it kept a step from being compiled.
    unfused: Counter[str] = field(default_factory=Counter)

    @classmethod
    def total(cls, workers: Iterable[Status]) -> KernelCounts:
        found = add_up(list(workers))["kernels"]
        return cls(**found | {"unfused": Counter(found["unfused"])})

    def __sub__(self, earlier: KernelCounts) -> KernelCounts:
        return KernelCounts(
            self.tasks - earlier.tasks,
            self.compiled - earlier.compiled,
            self.compile_seconds - earlier.compile_seconds,
            self.unfused - earlier.unfused,
        )

    def __bool__(self) -> bool:
        return bool(self.tasks or self.compiled or self.unfused)

    def __str__(self) -> str:
        compiled = f"{self.compiled:,} compiled in {self.compile_seconds:.2f} s"
        return f"{counted(self.tasks, 'task')} ran a kernel, {compiled}"

    def reasons(self) -> list[tuple[str, int]]:
        return ranked(self.unfused)
