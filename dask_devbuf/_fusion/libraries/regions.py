"""SciPy's labelling of a mask with two axes, done on its runs of pixels and not on each pixel.

dask-image labels every chunk several times, so this is most of the cost of its ``label``.
"""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_devbuf._kernels.errors import CannotFuse
from dask_devbuf._kernels.target import Allocate

#: If runs start or end more often than once in this many pixels, SciPy is as quick.
SPARSEST = 16
_CROSS = [[False, True, False], [True, True, True], [False, True, False]]


def label(
    allocate: Allocate, input: NDArray[Any], structure: Any = None, output: Any = None
) -> tuple[Any, int]:
    """Replaces ``scipy.ndimage.label``, whose arguments follow *allocate*."""
    is_plain = input.dtype == bool and input.ndim == 2 and input.flags.c_contiguous
    neighbours = np.asarray(_CROSS if structure is None else structure, bool)
    has_corners = neighbours.shape == (3, 3) and neighbours.all()
    if not (is_plain and output is None and (has_corners or neighbours.tolist() == _CROSS)):
        raise CannotFuse("these arguments of label")
    # A blank pixel at each end of a row keeps a run from continuing into the next row.
    pitch = input.shape[1] + 2
    pixels = np.pad(input, ((0, 0), (1, 1))).ravel()
    changes = pixels[1:] != pixels[:-1]
    if np.count_nonzero(changes) * SPARSEST > input.size or input.size >= 2**31 - 2:
        raise CannotFuse("labels of a very fine or very large mask")
    starts, stops = np.flatnonzero(changes).reshape(-1, 2).T.copy()
    del pixels, changes

    count, regions = _connect(starts, stops, pitch, reach=int(has_corners))
    labels = allocate(input.shape, np.dtype(np.int32))
    labels.fill(0)
    labels[input] = np.repeat(regions + 1, stops - starts)
    return labels, count


def _connect(starts: NDArray[Any], stops: NDArray[Any], pitch: int, reach: int) -> tuple[int, Any]:
    """Return the number of regions and each run's region, numbered in order of appearance."""
    sparse = importlib.import_module("scipy.sparse")
    graphs = importlib.import_module("scipy.sparse.csgraph")
    # The runs of the next row that touch a run are those from `first` to before `last`.
    first = _count_below(stops, starts + pitch - reach + 1)
    last = _count_below(starts, stops + pitch + reach)
    offsets = np.concatenate([[0], np.cumsum(last - first)])
    touched = np.arange(offsets[-1]) + np.repeat(first - offsets[:-1], last - first)
    links = sparse.csr_matrix((np.ones(len(touched)), touched, offsets), shape=(len(starts),) * 2)
    count, regions = graphs.connected_components(links, directed=False)
    return int(count), regions


def _count_below(values: NDArray[Any], limits: NDArray[Any]) -> NDArray[Any]:
    """Count the *values* below each limit. Both are sorted, so merging beats searching."""
    order = np.argsort(np.concatenate([limits, values]), kind="stable")
    return np.flatnonzero(order < len(limits)) - np.arange(len(limits))
