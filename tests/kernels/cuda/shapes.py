"""Cases for every shape of kernel. The values are whole, so a sum is exact in any order."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.kernels.cuda.harness import Case


def whole(*shape, dtype="f4"):
    values = np.random.default_rng(shape).integers(-9, 10, (2, *shape))
    return (values[0] + 1j * values[1] if np.dtype(dtype).kind == "c" else values[0]).astype(dtype)


def difference(x, y):
    return x - 2 * y


def pair(shape, views, axes=False, dtype="f4", reductions=("sum",)):
    """The `difference` of two views of one array, summed if there are *axes*."""
    reductions = () if axes is False else reductions
    return Case(difference, (whole(*shape, dtype=dtype),), views, reductions, axes or None)


def halves(x):
    return x[0], x[1]


def with_transpose(x):
    return x[0], x[1].T


def mixed(x, y, z):
    return x > y, x * z, (y + 1).astype("i1")


def with_holes(values):
    return np.where(abs(values) == 7, np.nan, values)


MAPS = {
    "packs": pair((2, 9000), halves),
    "packs and a tail": pair((2, 9000), lambda x: (x[0, :-1], x[1, :-1])),
    "only a tail": pair((2, 4), lambda x: (x[0, :3], x[1, :3])),
    "one unaligned input": pair((9000,), lambda x: (x[1:], x[:-1])),
    "a broadcast row": pair((70, 132), lambda x: (x, x[0])),
    "a broadcast column": pair((70, 132), lambda x: (x, x[:, :1])),
    "unaligned rows": pair((70, 133), lambda x: (x[:, :132], x[:, :1])),
    "odd rows": pair((70, 131), lambda x: (x, x[0])),
    "reversed": pair((70, 131), lambda x: (x[::-1], x[:, ::-1])),
    "three stepped loops": pair((9, 20, 31), lambda x: (x[::2, 1::2, ::-3], x[:5, :10, :11])),
    "no axes": pair((2, 1), lambda x: (x[0].reshape(()), x[1].reshape(()))),
    "no elements": pair((2, 0, 3), halves),
    "tiles": pair((2, 70, 70), with_transpose),
    "oblong tiles": pair((100, 100), lambda x: (x[:33], x[::-1, :33].T)),
    "tiles in three loops": pair((40, 40, 40), lambda x: (x[:, :5], x[:, 5:10].T), dtype="f8"),
    "a short side": pair((900,), lambda x: (x.reshape(3, 300), x.reshape(300, 3).T)),
    "complex packs": pair((2, 1502), lambda x: (x[0, :-1], x[1, :-1]), dtype="c8"),
    "bytes": pair((2, 9008), lambda x: (x[0, :-3], x[1, :-3]), dtype="i1"),
    "several dtypes": Case(mixed, tuple(whole(3001, dtype=d) for d in ("f4", "i2", "f8"))),
    "several turned inputs": Case(
        mixed,
        tuple(whole(50, 50, dtype=dtype) for dtype in ("f4", "i2", "c16")),
        lambda x, y, z: (x, y.T, z.T),
    ),
}

_MOMENTS = ("nansum", "nancount", "nanmax")
REDUCTIONS = {
    "everything in one block": pair((2, 1000), halves, None),
    "everything in two stages": pair((2, 99_996), lambda x: (x[0, :-1], x[1, :-1]), None),
    "everything in doubles": pair((2, 70_002), lambda x: (x[0, :-1], x[1, :-1]), None, "f8"),
    "everything, strided": pair((300, 301), lambda x: (x[:, 1:], x[::-1, :-1]), None),
    "one element": pair((2, 4), lambda x: (x[0, :1], x[1, :1]), None),
    "nothing": pair((2, 5, 0), halves, (1,)),
    "rows": pair((2, 37, 1000), halves, (1,)),
    "short rows": pair((2, 700, 3), halves, (1,)),
    "odd rows": pair((2, 37, 999), halves, (1,)),
    "rows for several warps": pair((2, 9, 5000), halves, (1,)),
    "rows in two stages": pair((2, 3, 40_000), halves, (1,)),
    "columns": pair((2, 300, 260), halves, (0,)),
    "short columns": pair((2, 3, 2000), halves, (0,)),
    "odd columns": pair((2, 100, 131), halves, (0,)),
    "columns in two stages": pair((2, 1100, 132), halves, (0,)),
    "few columns in two stages": pair((2, 20_000, 3), halves, (0,)),
    "the middle axis": pair((2, 5, 2100, 12), halves, (1,)),
    "the outer axes": pair((2, 50, 7, 40), halves, (0, 2)),
    "the outer axes, one short": pair((2, 300, 70, 3), halves, (0, 2)),
    "sliding windows": pair((3000,), lambda x: (sliding_window_view(x, 8), x[:8]), (1,)),
    "tiles": pair((2, 70, 70), with_transpose, None),
    "tiles in two stages": pair((2, 200, 200), with_transpose, None),
    "tiles by column": pair((1100, 1100), lambda x: (x[:, :40], x[:40].T), (0,)),
    "tiles by row": pair((100, 100), lambda x: (x[:50], x[:, :50].T), (1,)),
    "kept tiles": pair((140, 35, 35), lambda x: (x, x.transpose(0, 2, 1)), (0,)),
    "complex rows": pair((2, 9, 500), halves, (1,), "c8"),
    "booleans": Case(np.greater, (whole(2, 40, 64),), halves, ("any", "all", "sum"), (0,)),
    "narrow integers": pair((2, 9, 640), halves, (1,), "i1", ("min", "max", "sum", "prod")),
    "several results": Case(np.negative, (with_holes(whole(40_001)),), reductions=_MOMENTS),
    "a variance": Case(np.negative, (whole(2100, 36) + 1e6,), reductions=("squares",), axes=(0,)),
    "a product": Case(np.exp2, (whole(5, 300, dtype="f8"),), reductions=("prod",), axes=(1,)),
}

SHAPES = {f"map of {name}": case for name, case in MAPS.items()}
SHAPES |= {f"reduction of {name}": case for name, case in REDUCTIONS.items()}
