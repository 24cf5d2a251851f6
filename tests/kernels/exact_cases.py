"""Operands whose true result is itself a float, or lies at an end of its function's range."""

from fractions import Fraction

import numpy as np


def _held(numbers, dtype):
    """The rows of rational *numbers* that *dtype* holds exactly, as one array for each column."""
    limit = Fraction(float(np.finfo(dtype).max))

    def fits(number):
        return abs(number) <= limit and Fraction(float(dtype.type(float(number)))) == number

    return np.array([row for row in numbers if all(map(fits, row))], float).astype(dtype).T.copy()


def _powers(dtype):
    bases = [*map(Fraction, range(2, 41)), Fraction(1, 2), Fraction(3, 2), Fraction(5, 8), 1001]
    rows = [(b, n, Fraction(b) ** n) for base in bases for b in (base, -base) for n in range(35)]
    rows += [(b, n, Fraction(b) ** n) for b in (2, -2, 4, 8) for n in range(-1074, 1024, 7)]
    rows += [(k**d, Fraction(n, d), k**n) for k in range(2, 60) for d in (2, 4) for n in (1, 3)]
    return _held(rows, dtype)


def _triangles(dtype, random):
    digits = np.finfo(dtype).nmant // 2
    m, n = random.integers(1, 2 ** random.integers(2, digits + 1, 20000), (2, 20000))
    sides = np.array([m * m - n * n, 2 * m * n, m * m + n * n], dtype)
    reach = np.finfo(dtype).maxexp - 2 * digits - 2
    return np.hstack([sides, np.ldexp(sides, random.integers(-reach - 2 * digits, reach, 20000))])


def _cubes(dtype, random):
    limits = np.finfo(dtype)
    roots = np.arange(1, int(2 ** ((limits.nmant + 1) / 3)) + 1).astype(dtype)
    lowest, highest = (limits.minexp - limits.nmant) // 3 + 1, (limits.maxexp - limits.nmant) // 3
    roots = np.tile(roots, max(1, 20000 // len(roots)))
    roots = np.hstack([roots, -np.ldexp(roots, random.integers(lowest, highest, len(roots)))])
    return roots * roots * roots, roots


def exact_cases(dtype):
    """Return, for each ufunc, its operands and then their exact results."""
    dtype, random = np.dtype(dtype), np.random.default_rng(0)
    limits = np.finfo(dtype)
    exponents = np.arange(limits.minexp - limits.nmant, limits.maxexp)
    twos = np.ldexp(dtype.type(1), exponents)
    # Most powers of ten are rounded, but by too little to show in their logarithm.
    decades = np.arange(int(np.log10(limits.tiny)), int(np.log10(limits.max)) + 1)
    tens = np.array([float(f"1e{decade}") for decade in decades], dtype)
    return {
        np.cbrt: _cubes(dtype, random),
        np.exp2: (exponents.astype(dtype), twos),
        np.log2: (twos, exponents.astype(dtype)),
        np.log10: (tens, decades.astype(dtype)),
        np.power: _powers(dtype),
        np.hypot: _triangles(dtype, random),
    }


def near_the_ends(dtype):
    """The floats round each place where some function reaches an end of its range."""
    dtype = np.dtype(dtype)
    turns = [*range(1, 9), 101, 1001, 10**4 + 1, 10**5]
    places = np.array([1, *(turn * np.pi / 2 for turn in turns)], dtype)
    steps = np.unique(np.r_[0:2000, np.geomspace(2000, 2 ** (np.finfo(dtype).nmant // 2 + 2), 999)])
    steps = np.r_[steps, -steps].astype(f"i{dtype.itemsize}")
    beside = (places.view(steps.dtype)[:, None] + steps).view(dtype).ravel()
    sizes = np.geomspace(np.finfo(dtype).smallest_subnormal, np.finfo(dtype).max / 2, 20000)
    x = np.hstack([beside, sizes, np.geomspace(1e-10, 800, 50000), 0, np.inf]).astype(dtype)
    return np.hstack([x, -x])
