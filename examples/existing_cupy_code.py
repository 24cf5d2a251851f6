"""Time unchanged dask.array code before and after the one line that adds the plugin.

With a GPU the chunks are CuPy's, on dask-cuda's cluster. Without one they are NumPy's.
"""

import time

import click
import dask
import dask.array as da
import numpy as np
from distributed import Client, LocalCluster, wait

import dask_devbuf as db


def existing_code(size, seed):
    x = da.random.default_rng(seed).random((size, size), chunks=size // 8).persist()
    wait(x)
    start = time.perf_counter()
    result = float(((x - x.T) ** 2 + 2 * x * x.T).mean().compute())
    return result, time.perf_counter() - start


@click.command(help=__doc__)
@click.option("--size", default=8000)
def main(size):
    if db.DeviceContext().backend == "cuda":
        from dask_cuda import LocalCUDACluster as Cluster

        dask.config.set({"array.backend": "cupy"})
    else:
        Cluster = LocalCluster

    with Cluster(dashboard_address=None) as cluster, Client(cluster) as client:
        before = [existing_code(size, seed) for seed in range(3)]
        client.register_plugin(db.DevbufPlugin())
        after = [existing_code(size, seed) for seed in range(3, 6)]
        print(db.report(client))

    for label, runs in (("without", before), ("with", after)):
        print(f"{label} the plugin: {min(seconds for _, seconds in runs):.2f} s")
        # The expression is x**2 + x.T**2, whose mean for uniform numbers is 2/3.
        np.testing.assert_allclose([result for result, _ in runs], 2 / 3, atol=4 / size)
    print("Both match the expected value.")


if __name__ == "__main__":
    main()
