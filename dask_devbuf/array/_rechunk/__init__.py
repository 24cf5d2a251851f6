"""Plans `rechunk`, whose public function is in `_io.convert`.

`call` is the entry, and reads the cluster's state. `plan` chooses how often the data crosses the
network, `crossing` builds the tasks of one crossing, and `grids` has the geometry.
"""
