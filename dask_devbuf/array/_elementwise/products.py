"""Products of floats, held as a mantissa and a binary exponent.

The product of one chunk can overflow or underflow where that of the whole array does not.
"""

from __future__ import annotations

import math

import numpy as np

from dask_devbuf._backends.protocol import Array

#: Twice the largest exponent of a float64, since a power of two is applied in two halves.
_MAX_EXPONENT = 2046


def scaled_product(values: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """Multiply float64 or complex128 *values* over *axes*, kept: ``(mantissa, exponent)``."""
    kept = tuple(1 if i in axes else length for i, length in enumerate(values.shape))
    order = (*(i for i in range(values.ndim) if i not in axes), *axes)
    rows = values.transpose(order).reshape(math.prod(kept), -1)
    with np.errstate(all="ignore"):
        sizes = np.log2(abs(rows))
        # Rounding the running sum, and not each term, keeps the running product close to 1.
        running = np.rint(np.cumsum(np.where(np.isfinite(sizes), sizes, 0), axis=1))
        steps = np.concatenate([running[:, :1], running[:, 1:] - running[:, :-1]], axis=1)
        mantissa = times_power_of_two(rows, -steps).prod(axis=1)
    return mantissa.reshape(kept), running[:, -1].reshape(kept)


def times_power_of_two(values: Array, exponents: Array) -> Array:
    """``ldexp``, for complex *values* too."""
    exponents = np.clip(exponents, -_MAX_EXPONENT, _MAX_EXPONENT)
    half = np.floor(exponents / 2)
    return values * np.exp2(half) * np.exp2(exponents - half)
