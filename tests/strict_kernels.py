"""Importing this makes a program that the verifier rejects fail its task, and not run unfused."""

from dask_devbuf._kernels import target
from dask_devbuf._kernels.errors import InvalidProgram

IN_PRODUCTION = target.UNCAUGHT
target.UNCAUGHT += (InvalidProgram,)
