"""What each of Dask's known reductions comes to, on traced values."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from dask_devbuf._fusion.reductions import moments, positions, simple, weighted
from dask_devbuf._fusion.reductions.passes import Plan
from dask_devbuf._steps import known


def plan(name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Plan:
    """The chunk stage with this full *name*. The arrays among its *args* are traced values."""
    func, kwargs = known.unwrapped(func, kwargs)
    if name in known.FOLDS:
        return simple.single(known.FOLDS[name], *args, **kwargs)
    if name == known.POSITION:
        return positions.position(func, *args, **kwargs)
    if name in (known.MEAN, known.MOMENT):
        kwargs = _defaults(func) | kwargs
    return _PLANNERS[name](*args, **kwargs)


_PLANNERS: dict[str, Callable[..., Plan]] = {
    known.MEAN: moments.mean,
    known.MOMENT: moments.moment,
    known.EINSUM: weighted.einsum,
    known.TENSORDOT: weighted.tensordot,
    known.COARSEN: simple.coarsen,
}


@functools.lru_cache(maxsize=2)
def _defaults(func: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(func).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}
