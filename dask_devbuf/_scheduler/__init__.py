"""The code that runs on Dask's scheduler, and the client's calls to it."""
