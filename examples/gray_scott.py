"""Grow Gray-Scott patterns: two chemicals that react and diffuse, stepped with `stencil`."""

import click
import dask
import numpy as np
from distributed import Client, wait
from matplotlib.image import imsave

import dask_devbuf as db
import dask_devbuf.array as dba

U_SPREAD, V_SPREAD = 0.16, 0.08
FEED, KILL = 0.035, 0.06
STEPS_AT_A_TIME = 160
CHECKED_STEPS = 20


def laplacian(a):
    return np.roll(a, 1, 0) + np.roll(a, -1, 0) + np.roll(a, 1, 1) + np.roll(a, -1, 1) - 4 * a


def step(u, v):
    """One step in plain NumPy. It also works on whole arrays, since the edges wrap round."""
    reaction = u * v * v
    return {
        "u": u + U_SPREAD * laplacian(u) - reaction + FEED * (1 - u),
        "v": v + V_SPREAD * laplacian(v) + reaction - (FEED + KILL) * v,
    }


def on_device(fields):
    return {name: dba.asarray(x, chunks=(-(-len(x) // 2), -1)) for name, x in fields.items()}


def advance(fields, steps):
    (fields,) = dask.persist(dba.stencil(step, fields, depth=1, steps=steps, boundary="periodic"))
    wait(list(fields.values()))
    return fields


def seeded(side):
    """Make the starting fields: only u, except for a few squares of v."""
    random = np.random.default_rng(0)
    v = np.zeros((side, side), "float32")
    for row, column in random.integers(0, side, (side // 16, 2)):
        v[row : row + 10, column : column + 10] = 0.25
    return {"u": 1 - 2 * v, "v": v}


def check_against_numpy(side):
    fields = seeded(side)
    ours = advance(on_device(fields), CHECKED_STEPS)
    for _ in range(CHECKED_STEPS):
        fields = step(**fields)
    for name, expected in fields.items():
        np.testing.assert_allclose(dba.to_host(ours[name]).compute(), expected, atol=1e-6)


def check_against_theory(side):
    """With no v, a ripple in u fades by the same factor at every step."""
    ripple = np.cos(2 * np.pi * np.arange(side) / side) * np.ones((side, 1)) / 10
    factor = 1 - FEED - 4 * U_SPREAD * np.sin(np.pi / side) ** 2
    ours = advance(on_device({"u": 1 - ripple, "v": 0 * ripple}), CHECKED_STEPS)
    np.testing.assert_allclose(dba.to_host(ours["u"]).compute(), 1 - ripple * factor**CHECKED_STEPS)


@click.command(help=__doc__)
@click.option("--side", default=768, help="The cells along each side.")
@click.option("--steps", default=6400)
@click.option("--picture", default="gray-scott.png", help="Where the picture of v goes.")
def main(side, steps, picture):
    with db.local_cluster(n_workers=2) as cluster, Client(cluster) as client:
        check_against_numpy(side)
        check_against_theory(side)
        fields = on_device(seeded(side))
        with click.progressbar(range(0, steps, STEPS_AT_A_TIME), label="Reacting") as starts:
            for done in starts:
                fields = advance(fields, min(STEPS_AT_A_TIME, steps - done))
        imsave(picture, dba.to_host(fields["v"]).compute(), cmap="magma")
        print(db.report(client))
    print(f"Wrote {picture}. The steps match NumPy's, and a ripple fades as it should.")


if __name__ == "__main__":
    main()
