"""Steps whole arrays with NumPy alone, for `stencil` to be compared with."""

import numpy as np

import dask_devbuf.array as dba
from tests.fusion.rig import fusing, make_fuser

_MODES = {"reflect": "symmetric", "periodic": "wrap", "nearest": "edge"}


def _padded(array, shape, depths, sides):
    """Return *array* padded with its boundary, and the index of the original cells."""
    inner = []
    for axis, own in enumerate(array.shape):
        back = axis - array.ndim
        widths = [
            0 if kind == "none" or own != shape[back] else depths[back] for kind in sides[back]
        ]
        margins = []
        for side, kind in enumerate(sides[back]):
            pad = np.zeros((array.ndim, 2), int)
            pad[axis, side] = widths[side]
            mode = {"mode": _MODES[kind]} if kind in _MODES else {"constant_values": kind}
            wide = np.pad(array, pad, **mode) if widths[side] else array
            margins.append(wide.take(np.arange(widths[side]) + side * own, axis))
        array = np.concatenate([margins[0], array, margins[1]], axis)
        inner.append(slice(widths[0], widths[0] + own))
    return array.copy(), (*inner, ...)


def with_numpy(func, fields, depths, sides, steps):
    """Run a stencil in NumPy. *sides* maps each field's name to two boundaries for each axis."""
    fields, shape = dict(fields), np.broadcast_shapes(*(x.shape for x in fields.values()))
    for _ in range(steps):
        padded = {name: _padded(x, shape, depths, sides[name]) for name, x in fields.items()}
        for name, result in func(**{name: x for name, (x, _) in padded.items()}).items():
            fields[name] = np.asarray(result)[padded[name][1]]
    return fields


def untraced(func):
    """Wrap *func* so that it cannot be traced, and therefore runs uncompiled."""

    def call(*args, **tiles):
        assert all(tile.strides is not None for tile in (*args, *tiles.values()))
        return func(*args, **tiles)

    return call


def computed(x):
    """The values of *x*, and the reasons for which its sweeps were not compiled."""
    with fusing(fuser := make_fuser(False)):
        found = dba.to_host(x).compute(scheduler="sync")
    return found, set(fuser.tally.figures()["unfused"])
