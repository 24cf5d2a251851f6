"""`elementwise`: its graph, the task for one chunk, and its reductions."""
