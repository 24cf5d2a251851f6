"""The CUDA code generator. It gives source, grids and arguments, and imports no GPU library.

`plan` chooses the kernels of a launch, `source` writes the part of each that depends on its
program, and the files in ``templates`` are the rest. `generator` caches and queues them.
"""
