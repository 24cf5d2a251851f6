"""Learns how much device memory each kind of task allocates."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable

import zict
from dask.typing import Key
from dask.utils import key_split

MOST_KINDS = 1024
#: A kind's peak is the highest among this many of its latest runs.
RUNS_REMEMBERED = 16


class Demand:
    """What is known of one kind of task."""

    __slots__ = ("_peaks", "has_deadlocked")

    def __init__(self) -> None:
        self._peaks: deque[int] = deque(maxlen=RUNS_REMEMBERED)
        self.has_deadlocked = False

    @property
    def peak(self) -> int | None:
        """The most bytes that a recent run allocated; None until a task of this kind has run."""
        return max(self._peaks, default=None)

    def record(self, peak: int) -> None:
        self._peaks.append(peak)


class Demands:
    """The `Demand` of each recent kind of task. Use it on the event loop only."""

    def __init__(self) -> None:
        self._kinds: zict.LRU[Hashable, Demand] = zict.LRU(MOST_KINDS, {})

    def of(self, key: Key, spec: object, input_bytes: int) -> Demand:
        """The record for a task's kind: the tasks with a like name, function and input size."""
        code = getattr(getattr(spec, "func", None), "__code__", None)
        # The line number tells lambdas apart, which all have the same name.
        line = getattr(code, "co_firstlineno", None)
        kind = key_split(key[0] if type(key) is tuple else key), line, input_bytes.bit_length()
        try:
            return self._kinds[kind]
        except KeyError:
            demand = self._kinds[kind] = Demand()
            return demand
