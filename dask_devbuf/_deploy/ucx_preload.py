"""A preload for the workers of `local_cluster`, which Dask imports before they listen."""

from dask_devbuf._compat.ucx_guards import guard_connections

guard_connections()
