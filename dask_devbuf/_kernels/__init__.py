"""The kernel compiler: one tracer, one form of program, and a code generator for each target."""

# Importing it tells the tracer which of NumPy's functions it can answer.
from dask_devbuf._kernels import functions as functions
