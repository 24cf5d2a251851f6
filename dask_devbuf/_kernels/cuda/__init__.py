"""The CUDA code generator. It produces code, grids and arguments, and imports no GPU library.

`plan` chooses the kernels of a launch, `code` writes the part of each that depends on its program,
and the files in ``templates`` are the rest. `generator` caches and queues them.
"""
