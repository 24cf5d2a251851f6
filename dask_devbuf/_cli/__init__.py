"""The ``dask devbuf`` commands."""

import click


@click.group()
def devbuf() -> None:
    """Try and check dask-devbuf."""
