"""Stock Dask and dask-devbuf, measured in turns. Run ``python -m benchmarks --help``."""
