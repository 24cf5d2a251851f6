"""The demo's answer according to NumPy, worked out a few rows at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

SLAB_BYTES = 16 * 2**20
#: The results have a standard deviation of one, and differ only by the order of their sums.
TOLERANCE = 1e-8

Floats = NDArray[np.float64]


class Reference:
    """Reads all of *array* once, so a damaged file fails here and not on a worker."""

    def __init__(self, array: Any) -> None:
        self._array = array
        rows = max(1, SLAB_BYTES // (8 * math.prod(array.shape[1:])))
        self.slabs = [slice(start, start + rows) for start in range(0, array.shape[0], rows)]

        zeros = np.zeros(array.shape[1:])
        self._origin, self._mean, count, squares = zeros, zeros, zeros, zeros
        with np.errstate(over="raise"):
            for values, known in self._read():
                # Each column is measured from one of its own values, which keeps every digit
                # of a column that hardly varies.
                first = np.where(known, values, np.inf).min(axis=0)
                self._origin = np.where((count == 0) & np.isfinite(first), first, self._origin)
                values = values - self._origin
                added = known.sum(axis=0)
                mean = values.sum(axis=0, where=known) / np.maximum(added, 1)
                gap, share = mean - self._mean, added / np.maximum(count + added, 1)
                squares = squares + np.square(values - mean).sum(axis=0, where=known)
                squares = squares + gap**2 * count * share
                self._mean, count = self._mean + gap * share, count + added
        spread = np.sqrt(squares / np.maximum(count, 1))
        self._scale = np.where(spread > 0, spread, 1)

    def _read(self) -> Iterator[tuple[Floats, NDArray[np.bool]]]:
        for slab in self.slabs:
            values = np.asarray(self._array[slab], "f8")
            yield values, np.isfinite(values)

    def expected(self, slab: slice) -> Floats:
        values = np.asarray(self._array[slab], "f8")
        result: Floats = (values - self._origin - self._mean) / self._scale
        return result

    def compare(self, slab: slice, found: Floats) -> float:
        """The largest difference between *found* and these rows. Raises if it is too large."""
        expected = self.expected(slab)
        if found.shape != expected.shape:
            raise ValueError(
                f"rows from {slab.start} have shape {found.shape}, not {expected.shape}"
            )
        close = np.isclose(found, expected, TOLERANCE, TOLERANCE, equal_nan=True)
        if not close.all():
            at = tuple(map(int, np.unravel_index(close.argmin(), close.shape)))
            raise ValueError(
                f"element {(slab.start + at[0], *at[1:])} is {found[at]}, "
                f"and NumPy gives {expected[at]}"
            )
        finite = np.isfinite(expected)
        return float(np.abs(found[finite] - expected[finite]).max(initial=0))
