"""The kernel compiler: a tracer, a typed IR, and code generators for the host and for CUDA."""

# Importing `functions` registers the NumPy functions that the tracer supports.
from dask_devbuf._kernels import functions as functions
