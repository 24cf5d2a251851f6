"""The ``dask devbuf`` commands.

Every ``dask`` command loads this module, so each command imports its own code when it runs.
"""

from __future__ import annotations

from pathlib import Path

import click

from dask_devbuf._options import BACKENDS, ROUTES


@click.group()
def devbuf() -> None:
    """Try and check dask-devbuf."""


@devbuf.command("demo")
@click.argument("file", required=False, type=click.Path(path_type=Path, readable=False))
@click.option(
    "--sample",
    type=click.Choice(["table", "photo"]),
    default="table",
    help="What to work on when there is no FILE.",
)
@click.option("--scheduler", metavar="ADDRESS", help="Join this cluster instead of starting one.")
@click.option("--backend", type=click.Choice(BACKENDS), help="Where the buffers live.")
@click.option("--protocol", type=click.Choice(["tcp", "ucx"]), help="How local workers talk.")
@click.option("--route", type=click.Choice(ROUTES), help="How buffers reach the network.")
def _demo(
    file: Path | None, sample: str, scheduler: str | None, protocol: str | None, **options: str
) -> None:
    """Standardise an array's columns on a cluster.

    FILE is a .npy file or a Zarr array; without one, the demo makes its own data. The result
    is rechunked across the workers and checked against NumPy.

    With --sample photo, it runs ordinary Dask code on a photograph instead: as compiled
    kernels, checked against NumPy, and timed beside fuse=False.
    """
    from dask_devbuf._cli import demo_photo, demo_table

    if scheduler is not None and protocol:
        raise click.UsageError("--protocol is for a local cluster: --scheduler names its own")
    given = {name: value for name, value in options.items() if value}
    if file is None and sample == "photo":
        demo_photo.run(scheduler, protocol, given)
    else:
        demo_table.run(file, scheduler, protocol, given)


@devbuf.command("doctor")
@click.argument("address", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print the findings as one JSON object.")
def _doctor(address: str | None, as_json: bool) -> None:
    """Check this machine, and the cluster at ADDRESS.

    Each problem comes with its fix. The exit status is 0 unless one of them is an error.
    """
    from dask_devbuf._cli import doctor

    if not doctor.run(address, as_json=as_json):
        raise click.exceptions.Exit(1)
