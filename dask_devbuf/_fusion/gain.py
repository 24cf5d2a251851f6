"""Estimates whether fusing a call saves time. No answer here can change a result."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dask_devbuf._fusion.legality import is_array
from dask_devbuf._kernels.target import Target
from dask_devbuf._kernels.tracer import Value
from dask_devbuf._steps.calls import Call

#: A longer chain is cut into kernels of this many calls, which compile quickly and can be equal.
MOST_WAITING = 64


def is_large_enough(size: int, target: Target, *, always: bool) -> bool:
    """Whether a kernel over *size* elements pays for being traced."""
    return size >= (1 if always else target.smallest_gain)


def should_join(call: Call, size: int, waiting: Sequence[Call]) -> bool:
    """Whether *call*, over *size* elements, should share a kernel with the *waiting* calls."""
    # A kernel would compute a smaller value anew for each element that it is broadcast to.
    takes_smaller = any(
        type(slot.value) is Value and math.prod(slot.value.layout.shape) < size
        for slot in call.args
    )
    return not takes_smaller and len(waiting) < MOST_WAITING


def library_is_as_quick(call: Call) -> bool:
    """Whether *call* has nothing to be fused with, and is one that the library does well."""
    if not call.record.quick_dtypes or any(type(slot.value) is Value for slot in call.args):
        return False
    dtypes = {slot.value.dtype for slot in call.args if is_array(slot.value)}
    return len(dtypes) == 1 and dtypes.pop().kind in call.record.quick_dtypes
