"""`stencil`: its arguments, its graph, and the task that sweeps one chunk."""
