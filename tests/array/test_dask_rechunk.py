"""The tests of `rechunk` that ship with Dask, with ours in its place."""

import dask
import dask.array as da
import pytest

import dask_devbuf.array as dba

pytestmark = pytest.mark.slow

theirs = pytest.importorskip("dask.array.tests.test_rechunk")

#: It asks for at least as many tasks as Dask's own plan has.
ABOUT_DASKS_GRAPH = {"test_rechunk_intermediates"}

globals().update(
    (name, test)
    for name, test in vars(theirs).items()
    if name.startswith("test_") and name not in ABOUT_DASKS_GRAPH
)


@pytest.fixture(autouse=True)
def ours(monkeypatch):
    for owner in (theirs, da, da.Array):
        monkeypatch.setattr(owner, "rechunk", dba.rechunk)
    with dask.config.set({"devbuf.backend": "host", "scheduler": "sync"}):
        yield
