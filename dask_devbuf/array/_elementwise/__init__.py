"""`elementwise`, which applies a function, and optionally a reduction, in one pass.

`graph` is the entry, `fused` is the task for one chunk, and `mixing` refuses functions that are
not elementwise. For reductions, `partials` and `products` define the partial results, `merging`
combines them in a tree, and `batches` puts several blocks in one task.
"""
