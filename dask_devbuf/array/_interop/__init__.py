"""Makes device arrays work with Dask's backends, dataframes, xarray and dask-image."""
