"""What is known about the steps of a Dask task. Nothing here needs a device or a compiler."""
