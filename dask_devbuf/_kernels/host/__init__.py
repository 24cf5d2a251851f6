"""Kernels for the worker's own processor, written as vector code in LLVM's language."""
