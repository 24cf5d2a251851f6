"""The private names of dask.array that the operations need."""

# Under ``array.query-planning`` the public name takes only the planner's arrays.
from dask.array._reductions_generic import reduction

__all__ = ["reduction"]
