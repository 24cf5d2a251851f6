"""Which functions of a user's get the advice to use `elementwise` or `stencil`."""

import time

import numpy as np
import pytest
from numpy import exp, sort
from numpy.fft import fft

from dask_devbuf._fusion.advice import could_be_compiled

SCALE = 2.5
ORDER = np.arange(4)


def softened(x, knee=0.5):
    return np.where(x > knee, exp(-x), x).astype(np.float32)


def ordered(x):
    return sort(x)


class Scaled:
    def __init__(self, by):
        self.by = by

    def __call__(self, x):
        return x * self.by


class Applies:
    def __init__(self, func):
        self.func = func

    def __call__(self, x):
        return self.func(x) + 1


@pytest.mark.parametrize(
    "func",
    [
        softened,
        lambda x: np.sin(x),
        lambda x: softened(x) * SCALE,
        lambda x: x[2:] + x[:-2] - 2 * x[1:-1],
        lambda x: np.roll(x, 1, axis=0) - x,
        Scaled(3),
        Scaled(3).__call__,
        Applies(np.cos),
    ],
)
def test_arithmetic_on_cells_and_their_neighbours_could_be_compiled(func):
    assert could_be_compiled(func, [ORDER])


@pytest.mark.parametrize(
    "func",
    [
        lambda x: np.sort(x) * 2,
        lambda x: ordered(x) * 2,
        lambda x: abs(np.fft.fft(x)) ** 2,
        lambda x: abs(fft(x)) ** 2,
        lambda x: x - x.mean(),
        lambda x: x @ x.real,
        lambda x: x[ORDER] + 1,
        lambda x: x[x > 0],
        lambda x: np.add.accumulate(x),
        lambda x: np.logaddexp(x, x) + 1,
        lambda x: time.sleep(1) or x + 1,
        lambda x: print(x + 1),
        lambda x: x,
        Applies(np.sort),
        Applies(Applies),
    ],
)
def test_anything_else_could_not(func):
    assert not could_be_compiled(func, [ORDER])


def test_a_function_that_is_an_argument_is_looked_into():
    def twice(x, func):
        return 2 * func(x)

    assert could_be_compiled(twice, [ORDER, softened])
    assert not could_be_compiled(twice, [ORDER, ordered])
