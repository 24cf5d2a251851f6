"""What a benchmark is made of: a case, its sides, and what is measured of each."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from distributed import Client

ROOT = Path(__file__).parent.parent
OURS = "dask-devbuf"

#: One cluster for many sides, each of which warms up; the same with a single worker; a new one
#: for every run; or no cluster, in a process that is pinned to one core.
Place = Literal["cluster", "one worker", "new cluster", "one core"]


@dataclass(frozen=True)
class Settings:
    backend: str = "host"
    protocol: str = "tcp"
    workers: int = 2
    threads: int = 1
    #: The arrays are size x size float64. Other sizes are in proportion, from 12000.
    size: int = 12000
    chunk: int = 2000
    #: The side of a chunk that is sized for a GPU, and how many make the side of its array.
    card_chunk: int = 8192
    card_blocks: int = 3
    #: Timed runs in each turn.
    repeats: int = 5


@dataclass
class Trial:
    """One side, ready to be timed."""

    run: Callable[[], Any]
    #: Turns what `run` gave into numbers to compare between sides. Not timed.
    check: Callable[[Any], Any] = lambda result: result
    #: If `run` times itself, picks the seconds from what it gave.
    seconds: Callable[[Any], float] | None = None


@dataclass(frozen=True)
class Side:
    label: str
    #: Takes the client, the settings, and then whatever `inputs` made.
    prepare: Callable[..., Trial]
    stock: bool = True
    #: In place of the protocol of the settings.
    protocol: str | None = None
    #: How many times as fast as this side ours should be: the floor, and the goal.
    target: tuple[float, ...] = ()
    #: The backends on which the side can run; all if empty.
    backends: tuple[str, ...] = ()
    #: Makes data that the sides which follow keep using, for as long as theirs is equal.
    inputs: Callable[[Client, Settings], Sequence[Any]] | None = None
    place: Place = "cluster"
    #: The plugin's option.
    fuse: bool = True
    #: Whether a stock cluster on CUDA is dask-cuda's, and not Dask's own with an RMM pool.
    dask_cuda: bool = False
    #: A module that is imported before the timing starts. Without it, the side is skipped.
    needs: str | None = None
    #: Unless it is None, the ratio counts towards its group's geometric mean, with this target.
    mean_target: tuple[float, ...] | None = None
    #: Whether to measure the longest stall of the workers' event loops as well.
    watch_lag: bool = False

    def runs_on(self, backend: str) -> bool:
        return not self.backends or backend in self.backends

    def reason_to_skip(self) -> str | None:
        missing = self.needs and not importlib.util.find_spec(self.needs)
        return f"needs {self.needs}" if missing else None


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    ours: Side
    others: Sequence[Side]
    group: str = ""
    #: The relative difference that the sides' results may have.
    tolerance: float = 1e-9

    @property
    def sides(self) -> tuple[Side, ...]:
        return self.ours, *self.others


@dataclass
class Measurement:
    seconds: list[float] = field(default_factory=list)
    checks: list[Any] = field(default_factory=list)
    #: The workers' peak resident bytes, added up.
    peak_rss: int = 0
    errors: list[str] = field(default_factory=list)
    #: With the plugin, what the first run and the last added to the report's ``kernels``.
    kernels: dict[str, Any] = field(default_factory=dict)
    #: The longest stall of a worker's event loop in a timed run, in seconds, if it was watched.
    lag: float | None = None
    #: What the plugin's report said afterwards, if it was asked.
    report: str | None = None
    #: Why the side was left out, if it was.
    skipped: str | None = None

    def add(self, later: Measurement) -> None:
        self.seconds += later.seconds
        self.checks += later.checks
        self.errors += later.errors
        self.peak_rss = max(self.peak_rss, later.peak_rss)
        self.kernels = later.kernels or self.kernels
