"""Gives every float32 to the host's kernel for each function of one operand.

    python -m tests.kernels.sweep [--every N] [FUNCTION ...]

The true value is taken to be NumPy's in float64. The command prints each function's largest error
and how many results break each rule of `faults`. It fails if any does.
"""

import argparse
import sys
from collections import Counter

import numpy as np

from dask_devbuf._kernels.folds import fold
from dask_devbuf._kernels.host.target import HostTarget
from dask_devbuf._kernels.launch import Runner
from dask_devbuf._kernels.library import NUMPY
from dask_devbuf._kernels.nodes import FLOAT64, INT64
from dask_devbuf._kernels.ops import FUNCTIONS
from dask_devbuf._kernels.tracer import Trace

_UFUNCS = (getattr(np, name) for name in sorted(map(str, FUNCTIONS)))
UNARY = {ufunc.__name__: ufunc for ufunc in _UFUNCS if ufunc.nin == 1}
#: The ends of the functions' ranges, which count as rounded to the result's dtype.
RANGES = {
    **dict.fromkeys(("sin", "cos", "tanh"), (-1, 1)),
    **dict.fromkeys(("arcsin", "arctan"), (-np.pi / 2, np.pi / 2)),
    **dict.fromkeys(("exp", "exp2", "arccosh"), (0, np.inf)),
    "arccos": (0, np.pi),
    "arctan2": (-np.pi, np.pi),
    "cosh": (1, np.inf),
    "expm1": (-1, np.inf),
}
#: These have exact results beyond their zeros and those at 0 and infinity.
OFTEN_EXACT = ("cbrt", "exp2", "log2", "log10")
MOST_ULPS = 4
BLOCK = 2**18


def faults(name, x, found, true):
    """Return, for each rule, where *found* breaks it. *true* is at least as precise as *found*."""
    rounded = true.astype(found.dtype)
    low, high = RANGES.get(name, (-np.inf, np.inf))
    is_trivial = (x == 0) | np.isinf(x) | (true == 0)
    # Without more digits in *true*, every result would pass for an exact one.
    is_often_exact = name in OFTEN_EXACT and true.dtype != found.dtype
    is_exact = (rounded == true) & (is_trivial | is_often_exact)
    outside = (found < low) | (found > high)
    if name in ("exp", "exp2"):
        outside = outside | ((x <= 0) & (found > 1)) | ((x >= 0) & (found < 1))
    return {
        "range": outside,
        "sign": (np.signbit(found) != np.signbit(true)) & ~np.isnan(true),
        "finite": (np.isnan(found) != np.isnan(true)) | (np.isinf(found) != np.isinf(rounded)),
        "exact": is_exact & (found != rounded),
    }


def sweep(name, blocks):
    """The largest error in ulp over *blocks* of float32, and the counts of `faults`."""
    runner, worst, counts = Runner(HostTarget(), np.empty), 0.0, Counter()
    for x in blocks:
        read = Trace(runner.target, NUMPY).read
        with np.errstate(all="ignore"):
            (found,) = runner.evaluate([UNARY[name](read(x))])
            true = UNARY[name](x, dtype=FLOAT64)
            binade = (true.view("u8") & np.uint64(0x7FF << 52)).view(FLOAT64)
            # The comparison is a kernel too, or it would take several times as long as the rest.
            unit = np.maximum(read(binade), 2.0**-126) * 2.0**-23
            error = np.where(np.isfinite(read(found)), abs(read(found) - read(true)) / unit, 0)
            broken = faults(name, read(x), read(found), read(true))
            folds = [fold("nanmax", error.element, FLOAT64)]
            folds += [fold("sum", each.element, INT64) for each in broken.values()]
            largest, *totals = outputs = [np.empty(1, each.dtype) for each in folds]
            runner.reduce(folds, x.shape, (0,), outputs)
        worst = max(worst, largest.item())
        counts.update({rule: total.item() for rule, total in zip(broken, totals, strict=True)})
    return worst, dict(+counts)


def every_float32(step):
    offsets = np.arange(0, BLOCK * step, step, dtype="u4")
    for start in range(0, 2**32, BLOCK * step):
        yield (offsets + np.uint32(start)).view("f4")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth number")
    parser.add_argument("functions", nargs="*", default=list(UNARY), metavar="FUNCTION")
    arguments, failed = parser.parse_args(), False
    for name in arguments.functions:
        worst, counts = sweep(name, every_float32(arguments.every))
        print(f"{name:8} {worst:5.2f} ulp  {counts or 'no faults'}", flush=True)
        failed |= worst > MOST_ULPS or bool(counts)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
