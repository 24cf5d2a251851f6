"""The workers' ``kernels`` figures, added up."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from dask_devbuf._monitor.words import ranked


@dataclass(frozen=True)
class KernelCounts:
    tasks: int = 0
    compiled: int = 0
    compile_seconds: float = 0.0
    #: For each reason, the number of tasks in which it kept a step from being compiled.
    unfused: Counter[str] = field(default_factory=Counter)

    @classmethod
    def total(cls, workers: Iterable[Mapping[str, Any]]) -> KernelCounts:
        found = [worker["kernels"] for worker in workers]
        return cls(
            tasks=sum(figures["tasks"] for figures in found),
            compiled=sum(figures["compiled"] for figures in found),
            compile_seconds=sum(figures["compile_seconds"] for figures in found),
            unfused=sum((Counter(figures["unfused"]) for figures in found), Counter()),
        )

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
        return (
            f"{self.tasks:,} task{'s' * (self.tasks != 1)} ran a kernel, "
            f"{self.compiled:,} compiled in {self.compile_seconds:.2f} s"
        )

    def reasons(self) -> list[tuple[str, int]]:
        return ranked(self.unfused)
