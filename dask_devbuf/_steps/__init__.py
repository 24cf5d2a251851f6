"""What is known about the steps of a Dask task. Nothing here needs a device or a compiler.

A step is one function call inside a task. `record` says what can be known about a step, `table`
has the record of each known step, `recognition` finds the record of a call, and `calls` takes a
task apart into its calls.
"""
