"""Runs the steps of a task that are known as compiled kernels, and the others as they are."""
