import subprocess
import sys

import pytest

from dask_devbuf._backends import cuda_rules, discovery
from dask_devbuf._backends.discovery import Driver, resolve_backend


@pytest.mark.parametrize(
    "driver, problem", [(None, "no NVIDIA driver"), (Driver(13000, 0), "no GPU is visible")]
)
def test_without_a_gpu_auto_is_quietly_host_and_cuda_says_why(
    monkeypatch, recwarn, driver, problem
):
    monkeypatch.setattr(discovery, "find_driver", lambda: driver)
    assert resolve_backend("auto") == "host"
    assert not recwarn
    with pytest.raises(ValueError, match=problem):
        resolve_backend("cuda")


@pytest.mark.parametrize("version, extra", [(12080, "cu12"), (13010, "cu13")])
def test_a_gpu_without_libraries_gives_a_warning_that_names_the_extra(monkeypatch, version, extra):
    monkeypatch.setattr(discovery, "find_driver", lambda: Driver(version, 1))
    monkeypatch.setitem(sys.modules, "dask_devbuf._backends.cuda", None)
    with pytest.warns(RuntimeWarning, match=rf"dask-devbuf\[{extra}\]"):
        assert resolve_backend("auto") == "host"


def test_importing_the_package_does_not_import_cupy_or_ucx():
    script = """if True:
        import sys, dask_devbuf
        dask_devbuf.DevbufPlugin(backend="cuda")
        print(*{"cupy", "dask_cuda", "ucxx"} & set(sys.modules), end="none")"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "none"


def test_per_thread_default_streams_are_refused(monkeypatch):
    monkeypatch.setenv("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "0")
    cuda_rules.check_settings(0, 1)
    monkeypatch.setenv("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "1")
    with pytest.raises(ValueError, match="unset CUPY_CUDA_PER_THREAD_DEFAULT_STREAM"):
        cuda_rules.check_settings(0, 1)


@pytest.mark.parametrize(
    "visible, same", [("0,1", True), ("GPU-a,GPU-b", True), ("MIG-a, MIG-b", False), ("", True)]
)
def test_only_slices_of_a_card_differ_on_one_bus(monkeypatch, visible, same):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert (cuda_rules.gpu_identity("bus", 0) == cuda_rules.gpu_identity("bus", 1)) == same
