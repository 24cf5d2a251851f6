"""Labelling by runs gives SciPy's labels."""

import numpy as np
import pytest
from dask.task_spec import Task, TaskRef

from dask_devbuf._fusion.libraries import regions
from tests.fusion.rig import run

ndimage = pytest.importorskip("scipy.ndimage")

NOISE = np.random.default_rng(0).random((150, 130))
BLOBS = ndimage.gaussian_filter(NOISE, 8) > 0.5
MASKS = {
    "blobs": BLOBS,
    **{f"noise of {share}": share > NOISE for share in (0, 0.2, 0.45, 0.6, 1)},
    "a row": NOISE[:1] > 0.5,
    "a column": NOISE[:, :1] > 0.5,
}


def assert_same(found, expected):
    assert (found[1], type(found[1])) == (expected[1], int)
    np.testing.assert_array_equal(found[0], expected[0], strict=True)


@pytest.mark.parametrize("structure", [None, np.ones((3, 3))], ids=["sides", "corners"])
@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_the_labels_and_their_order_are_scipys(monkeypatch, mask, structure):
    monkeypatch.setattr(regions, "SPARSEST", 0)
    assert_same(regions.label(np.empty, mask, structure), ndimage.label(mask, structure))


@pytest.mark.parametrize(
    ("mask", "structure", "reason"),
    [
        (BLOBS, None, None),
        (BLOBS.T, None, "these arguments of label"),
        (BLOBS, np.eye(3), "these arguments of label"),
        (NOISE > 0.5, None, "labels of a very fine or very large mask"),
    ],
)
def test_a_task_says_what_it_left_to_scipy(mask, structure, reason):
    run(Task("first", abs, 1))  # A worker puts its patches in place with a task.
    found, figures = run(Task("key", ndimage.label, TaskRef("x"), structure=structure), x=mask)
    assert_same(found, ndimage.label(mask, structure))
    assert figures["unfused"] == ({reason: 1} if reason else {})
