"""`stencil`, which applies a function with a halo, step after step, to arrays called fields.

The graph: `call` is the entry, `arguments` and `outcomes` check the call, `rounds` adds the tasks.
The tasks: `halos` packs a chunk's borders, and `sweep` advances a chunk by several steps, with
kernels (`compiled`, `tilings`, `schedule`) or without (`uncompiled`). `tiles` sizes the tiles.
A function that cannot be traced is tested by `probe`, with `comparison` and the two `*samples`.
"""
