"""Solve a banded linear system by conjugate gradients, with each worker owning some rows.

The matrix has 4 on its diagonal, and -1 at SHIFT places to either side, wrapping round.
A worker's rows therefore need elements that others own: the search direction is
all-gathered at every step.
"""

import click
import numpy as np
from distributed import Client

import dask_devbuf as db

SHIFT = 1000


def multiply(p, start, stop, product):
    """This worker's rows of ``product = A @ p``, and its part of ``p @ product``."""
    rows = product.device_array()[start:stop]
    rows[:] = 4 * p[start:stop] - (np.roll(p, SHIFT) + np.roll(p, -SHIFT))[start:stop]
    return float((p[start:stop] * rows).sum())


def advance(p, start, stop, x, residual, product, alpha):
    x.device_array()[start:stop] += alpha * p[start:stop]
    own = residual.device_array()[start:stop]
    own -= alpha * product.device_array()[start:stop]
    return float((own * own).sum())


def redirect(p, start, stop, residual, beta):
    p[start:stop] = residual.device_array()[start:stop] + beta * p[start:stop]


def solve(b):
    p, x, residual, product = (db.StretchedBuffer(b.size, "f8") for _ in range(4))
    with p, x, residual, product:
        p.set(b)
        residual.set(b)
        norm = b @ b
        while norm > 1e-20 * (b @ b):
            alpha = norm / sum(p.run(multiply, product).values())
            before, norm = norm, sum(p.run(advance, x, residual, product, alpha).values())
            p.run(redirect, residual, norm / before)
            p.allgather()
        return x.get()


@click.command(help=__doc__)
@click.option("--size", default=2_000_000)
def main(size):
    b = np.random.default_rng(0).random(size)
    with db.local_cluster(n_workers=2) as cluster, Client(cluster) as client:
        x = solve(b)
        print(db.report(client))
    # The matrix is circulant, so the Fourier transform solves it too.
    eigenvalues = 4 - 2 * np.cos(2 * np.pi * SHIFT * np.fft.fftfreq(size))
    np.testing.assert_allclose(x, np.fft.ifft(np.fft.fft(b) / eigenvalues).real, atol=1e-7)
    print("The solution matches the one by FFT.")


if __name__ == "__main__":
    main()
