"""Send a pulse of sound down through three layers of rock, in three dimensions, with `stencil`."""

import click
import dask
import dask.array as da
import numpy as np
from distributed import Client, wait
from matplotlib.figure import Figure

import dask_devbuf as db
import dask_devbuf.array as dba

#: Where each layer starts, as a share of the depth, and its speed in cells for each step.
LAYERS = {0.0: 0.2, 0.6: 0.32, 0.8: 0.42}
SOURCE_DEPTH = 0.3
#: The weights of a fourth-order second derivative, from the middle cell outwards.
WEIGHTS = (-5 / 2, 4 / 3, -1 / 12)
STEPS_AT_A_TIME = 15
CHECKED_STEPS = 3


def step(now, before, speed):
    """`speed` varies only with depth, so its tile is a column that broadcasts."""
    curvature = 3 * WEIGHTS[0] * now
    for axis in range(3):
        for cells in (1, 2):
            curvature += WEIGHTS[cells] * (np.roll(now, cells, axis) + np.roll(now, -cells, axis))
    return {"now": 2 * now - before + speed**2 * curvature, "before": now}


def advance(fields, steps):
    (fields,) = dask.persist(dba.stencil(step, fields, depth=2, steps=steps, boundary="reflect"))
    wait(list(fields.values()))
    return fields


def in_one_medium(side, steps):
    """The exact pressure of a Gaussian pulse that starts at rest, if the top layer had no end."""
    cells = da.arange(side, chunks=-1) + 0.5
    depth, across = cells.rechunk(-(-side // 2)) - round(SOURCE_DEPTH * side), cells - side // 2
    radius = da.sqrt(depth[:, None, None] ** 2 + across[:, None] ** 2 + across**2)
    width, travelled = max(side / 48, 2), LAYERS[0] * steps
    shells = (r * da.exp(-((r / width) ** 2) / 2) for r in (radius - travelled, radius + travelled))
    return (sum(shells) / (2 * radius)).astype("float32")


def at_the_start(side):
    speed = np.empty((side, 1, 1), "float32")
    for top, value in LAYERS.items():
        speed[round(top * side) :] = value
    fields = {"now": in_one_medium(side, 0), "before": in_one_medium(side, -1), "speed": speed}
    return {name: dba.asarray(x) for name, x in fields.items()}


def check_against_numpy(fields):
    now, before, speed = (
        dba.to_host(fields[name]).compute() for name in ("now", "before", "speed")
    )
    for _ in range(CHECKED_STEPS):
        padded = (np.pad(x, 2, "symmetric") for x in (now, before))
        stepped = step(*padded, np.pad(speed, [(2, 2), (0, 0), (0, 0)], "symmetric"))
        now, before = stepped["now"][2:-2, 2:-2, 2:-2], now
    ours = dba.to_host(advance(fields, CHECKED_STEPS)["now"]).compute()
    np.testing.assert_allclose(ours, now, atol=1e-6)


def error_in_the_top_layer(fields, side):
    """The error relative to the pulse's height, before it meets a wall or the second layer."""
    steps = round(0.15 * side / LAYERS[0])
    exact = in_one_medium(side, steps)
    ours = dba.to_host(advance(fields, steps)["now"])
    return float(abs(ours - exact).max() / abs(exact).max())


def draw(section, path):
    axes = Figure(figsize=(5, 5), layout="constrained").subplots()
    peak = abs(section).max()
    axes.imshow(section, cmap="RdBu_r", vmin=-peak, vmax=peak)
    for top in list(LAYERS)[1:]:
        axes.axhline(top * len(section), color="grey", linewidth=0.8)
    axes.set(title="Pressure in the plane of the source", xlabel="across", ylabel="depth")
    axes.figure.savefig(path)


@click.command(help=__doc__)
@click.option("--side", default=192, type=click.IntRange(64), help="The cells along each side.")
@click.option("--steps", type=int, help="By default, enough to reach the deepest layer.")
@click.option("--picture", default="acoustic-wave.png", help="Where the picture goes.")
def main(side, steps, picture):
    with db.local_cluster(n_workers=2) as cluster, Client(cluster) as client:
        (fields,) = dask.persist(at_the_start(side))
        check_against_numpy(fields)
        error = error_in_the_top_layer(fields, side)
        assert error < 0.05, error
        steps = round(0.47 * side / LAYERS[0]) if steps is None else steps
        with click.progressbar(range(0, steps, STEPS_AT_A_TIME), label="Travelling") as starts:
            for done in starts:
                fields = advance(fields, min(STEPS_AT_A_TIME, steps - done))
        draw(dba.to_host(fields["now"][:, side // 2]).compute(), picture)
        print(db.report(client))
    print(f"Wrote {picture}. The steps match NumPy's, and the exact pulse within {error:.1%}.")


if __name__ == "__main__":
    main()
