"""All that knows a Dask worker: the plugin, tasks, transfers, spilling and reports."""
