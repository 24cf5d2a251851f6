"""Runs the known steps of a task as compiled kernels.

`fuser` takes each task from the worker, and `run` goes through the task's calls. For each call,
`legality` says whether a kernel may take its place and `gain` says whether that is worth doing.
Neither changes anything: only `run` and `backlog` do.
"""
