"""Runs the known steps of a task as compiled kernels."""
