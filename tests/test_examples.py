"""Runs the examples at a small size, and the README's code as it stands."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import forking
from tests.backends import stand_in
from tests.backends.helpers import skip_on_stand_in
from tests.support import CUDA, DEVICES

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
#: Each example's arguments, and the packages that it needs.
EXAMPLES = {
    "acoustic_wave": (["--side", "64", "--steps", "4"], ["matplotlib"]),
    "conjugate_gradients": (["--size", "5000"], []),
    "count_nuclei": (["--copies", "1"], ["dask_image", "skimage", "zarr"]),
    "diffuse_image": (["--copies", "1", "--steps", "5"], ["skimage"]),
    "existing_cupy_code": (["--size", "80"], []),
    "gray_scott": (["--side", "64", "--steps", "30"], ["matplotlib"]),
    "maps_to_time_series": (["--side", "64"], ["xarray", "zarr"]),
    "parquet_columns": (["--rows", "2000"], ["pandas", "pyarrow"]),
    "sea_temperature": (["--degrees", "2"], ["h5netcdf", "iris_sample_data", "xarray", "zarr"]),
}


def run(script, arguments, backend, folder, *, spawn=False):
    environment = {**os.environ, "DASK_DEVBUF__BACKEND": backend}
    if not spawn and (backend != "cuda" or stand_in.ACTIVE):
        environment = forking.environment(environment)
    command = [sys.executable, script, *arguments]
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_example_is_listed():
    assert {path.stem for path in (ROOT / "examples").glob("*.py")} == set(EXAMPLES)


@pytest.mark.parametrize("backend", DEVICES)
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_matches_its_independent_answer(name, backend, tmp_path):
    if (name, backend) == ("existing_cupy_code", "cuda"):
        skip_on_stand_in()  # CuPy's random numbers come from kernels that it ships compiled.
    arguments, packages = EXAMPLES[name]
    for package in packages:
        pytest.importorskip(package)
    printed = run(ROOT / "examples" / f"{name}.py", arguments, backend, tmp_path)
    assert f"{backend}:0" in printed
    assert "match" in printed.splitlines()[-1]


@pytest.mark.parametrize("backend", ["host", CUDA])
@pytest.mark.parametrize("page", ["README.md", "docs/getting-started.md", "docs/stencils.md"])
def test_the_code_in_the_docs_runs(page, backend, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    for number, block in enumerate(blocks):
        (script := tmp_path / f"block_{number}.py").write_text(block)
        assert run(script, [], backend, tmp_path, spawn=page == "README.md")
