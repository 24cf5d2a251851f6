import re
import sys
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest

import dask_devbuf as db
from dask_devbuf._cli import demo, demo_photo, demo_tone
from dask_devbuf._monitor.kernel_counts import KernelCounts
from tests.backends import stand_in
from tests.cli.test_demo import error_line, state
from tests.clusters import forking_workers
from tests.support import CUDA, MiB, eventually

pytestmark = pytest.mark.slow

SMALLER_KERNELS = """
def dask_setup(worker):
    from dask_devbuf._backends.cuda_kernels import CudaTarget
    from dask_devbuf._kernels.host.target import HostTarget
    CudaTarget.smallest_gain = HostTarget.smallest_gain
"""


@pytest.fixture(autouse=True)
def small_mosaic(monkeypatch):
    pytest.importorskip("skimage")
    monkeypatch.setattr(demo, "LATER_RUNS", 1)
    for name in ("HOST_CHUNK", "COLUMNS"):
        monkeypatch.setattr(demo_photo, name, 1)
    # On CUDA, a chunk of one photograph is too small to be compiled.
    monkeypatch.setattr(demo_photo, "CUDA_CHUNK", 64 * MiB)


@pytest.fixture
def corner(monkeypatch):
    photo = demo_photo.load_photo()[:64, :48]
    monkeypatch.setattr(demo_photo, "load_photo", lambda: photo)


def lines(result):
    """What the demo printed before the report, by label."""
    assert result.exit_code == 0, result.output
    found = result.stdout.partition("\n\n")[0].splitlines()
    return dict(re.split(" {2,}", line, maxsplit=1) for line in found)


@pytest.mark.parametrize("backend", ["host", CUDA])
def test_photograph_runs_as_kernels_and_is_timed_beside_fuse_false(run, backend, monkeypatch):
    counts, time = {}, demo.Runner.time

    def counted(runner, label, job, image):
        found = time(runner, label, job, image)
        counts[label] = KernelCounts.total(db.report(runner.client).to_dict().values())
        assert type(image._meta).__module__ == {"host": "numpy", "cuda": "cupy"}[backend]
        return found

    monkeypatch.setattr(demo.Runner, "time", counted)
    if backend == "cuda" and stand_in.ACTIVE:
        # The stand-in's kernels are slow, so it compiles chunks of the host's size instead.
        monkeypatch.setattr(demo_photo, "CUDA_CHUNK", 1)
        cluster = partial(db.local_cluster, preload=[SMALLER_KERNELS])
        monkeypatch.setattr(demo, "local_cluster", cluster)
    with forking_workers() if backend == "host" or stand_in.ACTIVE else nullcontext():
        printed = lines(run("demo", "--sample", "photo", "--backend", backend))
    assert "NASA" in printed["Photograph"]
    assert printed["Result"].startswith("matches NumPy")
    assert printed["Speed"].endswith("times that of fuse=False")
    assert printed["Kernels"] == str(counts["fuse=True"])
    assert counts["fuse=True"].compiled > 0
    assert counts["fuse=False"].tasks == 0


def test_every_run_does_the_whole_job(run, bare, corner, monkeypatch):
    monkeypatch.setattr(demo, "LATER_RUNS", 2)
    before = state(bare)
    lines(run("demo", "--sample", "photo", "--scheduler", bare.scheduler.address))
    last_step = bare.cluster.scheduler.task_prefixes["astype"]
    assert last_step.state_counts["memory"] == 3 * 4
    assert state(bare) == before
    assert eventually(lambda: not bare.cluster.scheduler.tasks)


def test_a_running_cluster_keeps_its_plugin_so_nothing_is_compared(run, client, corner):
    def agents():
        return client.run(lambda dask_worker: id(dask_worker.handlers["devbuf_status"]))

    before = agents(), state(client)
    printed = lines(run("demo", "--sample", "photo", "--scheduler", client.scheduler.address))
    assert printed["Result"].startswith("matches NumPy")
    assert "Time" in printed
    assert not {"Unfused", "Speed"} & set(printed)
    assert (agents(), state(client)) == before


@pytest.mark.parametrize("factor", [1.0001, np.nan])
def test_wrong_result_fails_and_names_an_element(run, bare, corner, monkeypatch, factor):
    def wrong_on_dask(image):
        return demo_tone.tone_map(image) * (1 if isinstance(image, np.ndarray) else factor)

    monkeypatch.setattr(demo_photo, "tone_map", wrong_on_dask)
    line = error_line(run("demo", "--sample", "photo", "--scheduler", bare.scheduler.address))
    assert re.search(r"differs from NumPy's: element \(.+\) of chunk \(0, 0, 0\)", line)


def test_numpy_gives_a_mosaic_the_same_tones_as_its_photograph(corner):
    photo = demo_photo.load_photo()
    whole = demo_tone.mosaic(photo, 2, (2, 3)).compute(scheduler="synchronous")
    expected = np.tile(demo_tone.tone_map(photo), (4, 6, 1))
    np.testing.assert_allclose(demo_tone.tone_map(whole), expected, atol=demo_photo.TOLERANCE)


def test_a_file_comes_before_the_sample(run, tmp_path):
    assert "no such file" in error_line(run("demo", "--sample", "photo", tmp_path / "x.npy"))


def test_without_scikit_image_it_names_the_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "skimage.data", None)
    assert "dask-devbuf[demo]" in error_line(run("demo", "--sample", "photo"))
