"""Smooth a photograph while keeping its edges: Perona-Malik diffusion with `stencil`."""

import click
import numpy as np
from distributed import Client
from skimage import data

import dask_devbuf as db
import dask_devbuf.array as dba

RATE = 0.2
#: Differences much larger than this count as edges, and do not flow.
EDGE = 0.05


def flow(difference):
    return difference / (1 + (difference / EDGE) ** 2)


def diffuse(tile):
    """One step. It reads one cell away, and its outer cells are discarded."""
    out, middle = tile.copy(), tile[1:-1, 1:-1]
    for neighbour in (tile[:-2, 1:-1], tile[2:, 1:-1], tile[1:-1, :-2], tile[1:-1, 2:]):
        out[1:-1, 1:-1] += RATE * flow(neighbour - middle)
    return out


def with_numpy(image, steps):
    """The same equation written another way: as the divergence of the flow between cells."""
    for _ in range(steps):
        image = image + RATE * sum(
            np.diff(flow(np.diff(image, axis=axis)), axis=axis, prepend=0, append=0)
            for axis in (0, 1)
        )
    return image


@click.command(help=__doc__)
@click.option("--copies", default=4, help="The 512 x 512 photograph is tiled this often each way.")
@click.option("--steps", default=20)
def main(copies, steps):
    image = np.tile(data.camera(), (copies, copies))
    with db.local_cluster() as cluster, Client(cluster) as client:
        x = dba.asarray(image, chunks=256 * copies) / 255
        smooth = dba.to_host(dba.stencil(diffuse, x, 1, steps=steps, boundary="nearest")).compute()
        print(db.report(client))
    np.testing.assert_allclose(smooth, with_numpy(image / 255, steps), atol=1e-9)
    print("The smoothed image matches NumPy's.")


if __name__ == "__main__":
    main()
