"""Every call of the table is right, and runs where the docs say that it does."""

import re

import pytest

import dask_devbuf as db
from tests.clusters import on_clusters
from tests.support import BACKENDS

for package in ("dask_image", "flox", "h5netcdf", "h5py", "pyarrow", "xarray"):
    pytest.importorskip(package)

from tests.workflows import page, table  # noqa: E402

pytestmark = [pytest.mark.slow, on_clusters(*BACKENDS)]

PLACES = page.read()
#: Whatever CuPy does with them, these must stay on the device.
ON_DEVICE = re.compile(
    r"t\.lat\)\)$|\bwhere\(|weighted|rolling|(groupby|resample).*\.(sum|mean)\(|^(t|ds|x)\.(sum|mean)"
)


@pytest.mark.parametrize("call", table.CALLS, ids=str)
def test_a_call_gives_numpys_result_and_stays_on_the_device_if_it_should(shared, call):
    if "zarr" in call.code:
        pytest.importorskip("zarr")
    host_steps = table.check(call, shared)
    if PLACES[call] == "device" or shared.backend == "host":
        assert host_steps == []


def test_the_page_has_every_call_and_the_commonest_stay_on_the_device():
    assert list(PLACES) == table.CALLS
    assert len({call.code for call in PLACES}) >= 150
    assert {PLACES[call] for call in PLACES if ON_DEVICE.search(call.code)} == {"device"}


def test_the_report_names_the_steps_on_the_host(shared):
    table.check(table.Call("dask.array", "da.linalg.inv(square)"), shared)
    assert ("ran on the host: " in str(db.report(shared))) == (shared.backend != "host")
