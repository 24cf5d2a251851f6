"""Runs a call on our arrays and on NumPy's, and compares the two."""

import functools
import warnings
from collections import Counter
from tempfile import TemporaryDirectory
from typing import NamedTuple

import dask
import numpy as np
import pandas as pd
import xarray as xr

import dask_devbuf as db
import dask_devbuf.array as dba
from dask_devbuf._backends.array_proxy import leaves
from dask_devbuf._backends.discovery import backend_of
from tests.workflows import calls, inputs


class Call(NamedTuple):
    library: str
    code: str

    def __str__(self):
        return f"{self.library}: {self.code}"


SECTIONS = {
    "dask.array": calls.DASK,
    "xarray": calls.XARRAY,
    "xarray with flox": calls.GROUPS,
    "xarray without flox": calls.GROUPS,
    "dask-image": calls.IMAGE,
    "stores": calls.STORES,
}
CALLS = [Call(name, line) for name, text in SECTIONS.items() for line in text.strip().splitlines()]
#: By client, `host_steps` after its last call, if that passed. This saves a report for each call.
_last_counts = {}


def evaluate(call, place):
    """The parts of the call's result, computed and on the host."""
    *statements, last = call.code.split("; ")
    flox = xr.set_options(use_flox=call.library != "xarray without flox")
    with TemporaryDirectory() as folder, flox, warnings.catch_warnings():
        # The libraries warn of the same things on any arrays.
        warnings.simplefilter("ignore")
        names = inputs.names(call.code, place, f"{folder}/data")
        for statement in statements:
            exec(statement, names)
        return [_on_host(part) for part in leaves(dask.compute(eval(last, names)))]


def _on_host(part):
    if isinstance(part, xr.DataArray | xr.Dataset):
        arrays = part.data_vars.values() if isinstance(part, xr.Dataset) else [part]
        for array in arrays:
            array.variable.data = _on_host(array.data)
    return part.get() if backend_of(part) else part


@functools.cache
def with_numpy(call):
    with dask.config.set(scheduler="sync"):
        return evaluate(call, lambda x: x)


def assert_same(found, expected):
    for ours, right in zip(found, expected, strict=True):
        if isinstance(right, xr.DataArray | xr.Dataset):
            xr.testing.assert_allclose(ours, right, rtol=1e-7, atol=1e-12)
            assert _dtypes(ours) == _dtypes(right)
        elif isinstance(right, pd.DataFrame | pd.Series):
            pd.testing.assert_frame_equal(pd.DataFrame(ours), pd.DataFrame(right))
        else:
            np.testing.assert_allclose(ours, right, rtol=1e-7, atol=1e-12, strict=True)


def _dtypes(result):
    return dict(result.dtypes) if isinstance(result, xr.Dataset) else result.dtype


def host_steps(client):
    workers = db.report(client).to_dict().values()
    return sum((Counter(worker["host_steps"]) for worker in workers), Counter())


def check(call, client):
    """Raise unless the call is right on our arrays. Return the steps that ran on the host."""
    expected, before = with_numpy(call), _last_counts.pop(client.id, None)
    if before is None:
        before = host_steps(client)
    assert_same(evaluate(call, dba.asarray), expected)
    _last_counts[client.id] = after = host_steps(client)
    return sorted(after - before)
