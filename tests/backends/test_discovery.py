import multiprocessing
import os
import shutil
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


@pytest.mark.parametrize(
    ("name", "value"),
    [("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "1"), ("CUDF_PER_THREAD_STREAM", "0")],
)
def test_per_thread_default_streams_are_refused(monkeypatch, name, value):
    monkeypatch.setenv("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "0")
    cuda_rules.check_settings(0, 1)
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"unset {name}"):
        cuda_rules.check_settings(0, 1)


def test_another_threads_capture_of_a_graph_is_no_fault():
    assert list(filter(cuda_rules.is_fault, (0, 600, 700, 719, 900, 999))) == [700, 719, 999]


#: Like NVIDIA's, it reads the variable once. It then gives its value as the number of GPUs.
DRIVER = """
#include <stdlib.h>
static int gpus = -1;
extern "C" int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
extern "C" int cuDeviceGetCount(int* count) { return *count = gpus, 0; }
extern "C" int cuInit(unsigned) {
    if (gpus < 0) gpus = atoi(getenv("CUDA_VISIBLE_DEVICES"));
    return 0;
}
"""
SCRIPT = """
from distributed import Client
import dask_devbuf as db
from dask_devbuf._backends.discovery import find_driver

context = db.DeviceContext()
if __name__ == "__main__":
    options = {"host": "127.0.0.1", "dashboard_address": None}
    with Client(n_workers=1, env={"CUDA_VISIBLE_DEVICES": "3"}, **options) as client:
        print(find_driver().gpus, client.submit(find_driver).result().gpus)
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_a_context_at_module_level_does_not_start_a_worker_on_the_wrong_gpu(tmp_path):
    build = ["g++", "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    (tmp_path / "script.py").write_text(SCRIPT)
    # This driver has too little for CuPy.
    (tmp_path / "cupy.py").write_text("raise ImportError")
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "8"}
    command = [sys.executable, tmp_path / "script.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)
    assert done.stdout.split() == ["8", "3"], done.stderr


def test_a_worker_whose_script_has_started_cuda_on_another_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(cuda_rules, "_taken_early", None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with monkeypatch.context() as importing:
        importing.setattr(multiprocessing.current_process(), "_inheriting", True, raising=False)
        cuda_rules.check_settings(0, 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    cuda_rules.check_settings(0, 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
    with pytest.raises(ValueError, match=r"given GPU 1, .* on GPU 0\. Put the code"):
        cuda_rules.check_settings(0, 2)


@pytest.mark.parametrize(
    "visible, same", [("0,1", True), ("GPU-a,GPU-b", True), ("MIG-a, MIG-b", False), ("", True)]
)
def test_only_slices_of_a_card_differ_on_one_bus(monkeypatch, visible, same):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert (cuda_rules.gpu_identity("bus", 0) == cuda_rules.gpu_identity("bus", 1)) == same
