"""Moves arrays, files and dataframes to the device and back.

`convert` has `asarray` and `to_host`. `sources` reads memory maps, HDF5, netCDF and Zarr,
`files` detects that a file has changed, and `frames` turns dataframe partitions into chunks.
"""
