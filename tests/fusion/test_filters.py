"""SciPy's separable filters give the same bits as kernels."""

import numpy as np
import pytest
from dask.task_spec import Task, TaskRef

from dask_devbuf._fusion.libraries import filters
from tests.fusion.rig import make_fuser, outcome, run

ndimage = pytest.importorskip("scipy.ndimage")

IMAGE = np.random.default_rng(0).random((90, 70, 60)) * 255
FILTERS = {
    "gaussian_filter": {"sigma": (1.5, 0, 1)},
    "gaussian_gradient_magnitude": {"sigma": 0.5},
    "gaussian_laplace": {"sigma": 0.5},
    "laplace": {},
    "prewitt": {"axis": 0},
    "sobel": {},
}


def compare(name, image, **options):
    """Gives the report's ``kernels``."""
    func, before = getattr(ndimage, name), image.copy()
    found, figures = run(Task("key", func, TaskRef("x"), **options), x=image)
    np.testing.assert_array_equal(found, func(image, **options), strict=True)
    np.testing.assert_array_equal(image, before)
    return figures


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", FILTERS)
def test_each_filter_is_compiled(name, dtype):
    image = IMAGE.astype(dtype)
    image[40, 30, 20] = np.nan
    figures = compare(name, image, **FILTERS[name])
    assert (figures["tasks"], figures["unfused"]) == (1, {})


@pytest.mark.parametrize("mode", ["reflect", "constant", "nearest", "mirror", "wrap"])
@pytest.mark.parametrize("image", [IMAGE.astype("u1").T, IMAGE[::-1, 3].astype("i2"), IMAGE[0, 0]])
def test_every_boundary_layout_and_slab_is_scipys(monkeypatch, image, mode):
    monkeypatch.setattr(filters, "SLAB", image.size // 3)
    assert compare("gaussian_filter", image, sigma=1, mode=mode, cval=9)["unfused"] == {}


@pytest.mark.parametrize(
    ("name", "image", "options", "reason"),
    [
        ("sobel", IMAGE.astype("u1"), {}, "this filter of uint8"),
        ("gaussian_filter", IMAGE, {"sigma": 5}, "a filter of this width"),
        ("gaussian_filter", IMAGE.astype(">f8"), {"sigma": 1}, "dtype >f8"),
        ("gaussian_filter", IMAGE > 99, {"sigma": 1}, "a filter of bool"),
    ],
)
def test_what_is_left_to_scipy_is_counted(name, image, options, reason):
    assert reason in compare(name, image, **options)["unfused"]


def test_an_error_is_scipys():
    task = Task("key", ndimage.gaussian_filter, TaskRef("x"), 1, mode="sideways")
    assert outcome(lambda: run(task, x=IMAGE)) == outcome(lambda: task({"x": IMAGE}))


def test_nothing_is_compiled_without_fuse():
    fuser = make_fuser(False)
    fuser.run(Task("key", ndimage.sobel, TaskRef("x")), {"x": IMAGE})
    assert fuser.tally.figures()["tasks"] == 0
