"""Decides which worker owns which elements of a StretchedBuffer."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

Ranges = dict[str, tuple[int, int]]


def find_worker(worker: object, workers: Mapping[str, object]) -> str:
    """The address of *worker*, an address or a name. *workers* maps addresses to names."""
    for address, name in workers.items():
        if worker in (address, name):
            return address
    raise ValueError(f"{worker!r} is not one of the workers {', '.join(workers)}")


def make_ranges(
    size: int, workers: Mapping[str, object], given: Mapping[Any, Any] | Sequence[Any] | None
) -> Ranges:
    """Check the *given* ranges, or split *size* evenly. A worker left out owns nothing."""
    addresses = sorted(workers)
    if given is None:
        edges = [size * i // len(addresses) for i in range(len(addresses) + 1)]
        return dict(zip(addresses, itertools.pairwise(edges), strict=True))
    if not isinstance(given, Mapping):
        if len(given) != len(addresses):
            raise ValueError(f"{len(given)} ranges were given for {len(addresses)} workers")
        given = dict(zip(addresses, given, strict=True))

    found: Ranges = {}
    for worker, bounds in given.items():
        address = find_worker(worker, workers)
        if address in found:
            raise ValueError(f"worker {address} is given two ranges")
        found[address] = start, stop = _bounds(bounds)
        if not 0 <= start <= stop <= size:
            raise ValueError(f"the range {bounds} of worker {worker} is out of bounds 0 to {size}")
    filled = sorted((bounds, who) for who, bounds in found.items() if bounds[0] < bounds[1])
    for (first, one), (second, other) in itertools.pairwise(filled):
        if second[0] < first[1]:
            raise ValueError(f"the ranges {first} of {one} and {second} of {other} overlap")
    return {address: found.get(address, (0, 0)) for address in addresses}


def _bounds(bounds: Any) -> tuple[int, int]:
    if isinstance(bounds, range) and bounds.step == 1:
        return bounds.start, bounds.stop
    try:
        start, stop = map(operator.index, [] if isinstance(bounds, range) else bounds)
    except (TypeError, ValueError):
        raise TypeError(f"a range is a pair of integers (start, stop), got {bounds!r}") from None
    return start, stop
