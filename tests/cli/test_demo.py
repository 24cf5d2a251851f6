import os
import re
import subprocess
import sys

import dask
import numpy as np
import pytest
from dask.utils import parse_bytes

import dask_devbuf as db
from dask_devbuf._cli import demo_table, terminal
from tests.support import eventually

UCX, GPU = pytest.mark.ucx, pytest.mark.gpu


def table(rows=96, columns=40):
    return np.random.default_rng(0).normal(5, 3, (rows, columns))


def awkward():
    x = table()
    x[::7, 0] = x[:, 1] = x[1:, 2] = np.nan
    x[:, 3] = 0.1
    x[5, 4], x[:, 5] = np.inf, -np.inf
    x[:, 6] += 1e12
    return x


def moved(output):
    found = re.search(r"^Moved +(.+) direct, (.+) staged$", output, re.MULTILINE)
    return dict(zip(("direct", "staged"), map(parse_bytes, found.groups()), strict=True))


def error_line(result):
    assert result.exit_code == 1
    (line,) = result.stderr.splitlines()
    return line


@pytest.fixture
def small(tmp_path):
    np.save(tmp_path / "small.npy", table())
    return tmp_path / "small.npy"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "route"),
    [
        ("--backend host --protocol tcp", "direct"),
        pytest.param("--backend simulated --protocol ucx", "direct", marks=UCX),
        pytest.param("--backend host --protocol ucx --route staged", "staged", marks=UCX),
        pytest.param("--backend cuda --protocol tcp", "staged", marks=GPU),
        pytest.param("--backend cuda --protocol ucx", "direct", marks=[GPU, UCX]),
    ],
)
def test_real_image_takes_the_route_on_a_cluster_of_the_demos_own(tmp_path, flags, route):
    image = pytest.importorskip("skimage.data").astronaut()
    np.save(tmp_path / "astronaut.npy", image)
    program = "from dask_devbuf._cli import devbuf; devbuf()"
    command = [sys.executable, "-c", program, "demo", tmp_path / "astronaut.npy", *flags.split()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    steps = [line.split()[0] for line in result.stdout.partition("\n\n")[0].splitlines()]
    assert " ".join(steps) == "Input Cluster Load Standardise Rechunk Check Result Moved"
    assert "512 x 512 x 3 uint8" in result.stdout
    assert "matches NumPy" in result.stdout
    sent = moved(result.stdout)
    assert sent.pop(route) >= image.size / 4 or "1 worker," in result.stdout
    assert list(sent.values()) == [0]


def test_real_image_is_staged_over_tcp_and_counted_as_the_workers_count_it(run, client, tmp_path):
    def staged():
        return sum(worker["sent"]["staged"] for worker in db.report(client).to_dict().values())

    image = pytest.importorskip("skimage.data").camera()
    np.save(tmp_path / "camera.npy", image)
    before = staged()
    sent = moved(
        run("demo", tmp_path / "camera.npy", "--scheduler", client.scheduler.address).output
    )
    assert sent["direct"] == 0
    assert image.size / 4 <= sent["staged"] <= (staged() - before) * 1.01


@pytest.mark.parametrize(
    "array",
    [
        pytest.param(np.asfortranarray(table()).astype(">f4"), id="big-endian Fortran"),
        pytest.param(table().astype("i2"), id="integer"),
        pytest.param(table() > 5, id="bool"),
        pytest.param(awkward(), id="NaN, infinite and constant columns"),
        pytest.param(table().ravel().astype("f2"), id="1-D"),
        pytest.param(table(1, 1), id="one element"),
    ],
)
def test_ordinary_file_matches_numpy(run, client, tmp_path, array):
    np.save(tmp_path / "x.npy", array)
    result = run("demo", tmp_path / "x.npy", "--scheduler", client.scheduler.address)
    assert result.exit_code == 0, result.output
    assert "matches NumPy" in result.output


def test_generated_data_needs_no_file(run, client, monkeypatch):
    monkeypatch.setattr(demo_table.GeneratedTable, "shape", (300, 200))
    result = run("demo", "--scheduler", client.scheduler.address)
    assert "generated data: 300 x 200 float64" in result.output
    assert moved(result.output)["staged"] > 0


@pytest.mark.parametrize(("name", "hidden"), [("x.zarr", False), ("x.zarr", True), ("x.npy", True)])
def test_workers_need_not_see_the_file(run, client, tmp_path, monkeypatch, name, hidden):
    save = pytest.importorskip("zarr").save_array if name.endswith("zarr") else np.save
    save(tmp_path / name, table())
    monkeypatch.chdir(tmp_path)
    # This path leads somewhere else in each process.
    path = f"/proc/self/cwd/{name}" if hidden else name
    assert not any(client.run(os.path.exists, path).values())
    result = run("demo", path, "--scheduler", client.scheduler.address)
    assert "matches NumPy" in result.output


def test_reference_in_slabs_is_numpys_own_answer(monkeypatch):
    monkeypatch.setattr(demo_table, "SLAB_BYTES", 3000)
    x = awkward()
    reference = demo_table.Reference(x)
    found = np.concatenate([reference.expected(slab) for slab in reference.slabs])
    plain = x[:, [0, *range(7, 40)]]
    assert len(reference.slabs) > 5
    np.testing.assert_allclose(
        found[:, [0, *range(7, 40)]], (plain - np.nanmean(plain, 0)) / np.nanstd(plain, 0)
    )
    assert np.isnan(found[:, 1]).all()
    assert found[0, 2] == 0
    assert (found[:, 3] == 0).all()
    assert np.isinf(found[:, 4]).sum() == 1
    assert found[:, 6].std() == pytest.approx(1, abs=1e-12)


def test_wrong_result_fails_and_names_an_element(run, client, small, monkeypatch):
    right = demo_table.standardise
    monkeypatch.setattr(demo_table, "standardise", lambda x: right(x) * 1.0001)
    line = error_line(run("demo", small, "--scheduler", client.scheduler.address))
    assert "differs from NumPy's: element (0, 0)" in line


@pytest.mark.parametrize(
    ("content", "cut", "cause"),
    [
        (None, None, "no such file"),
        (b"", None, "truncated"),
        (b"a,b\n1,2\n", None, "neither a .npy file nor a Zarr array"),
        (table(), 40, "it is truncated"),
        (table(), -8, "it is truncated"),
        (np.array([{}, None]), None, "object dtype"),
        (np.array(["a"]), None, "dtype <U1"),
        (np.array([1j]), None, "dtype complex128"),
        (np.zeros((0, 3)), None, "is empty"),
        (np.array(1.0), None, "single value"),
        (np.array([1e300, -1e300]), None, "overflow"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_file_gets_one_line(run, tmp_path, content, cut, cause):
    path = tmp_path / "x.npy"
    if isinstance(content, np.ndarray):
        np.save(path, content)
        content = path.read_bytes()[:cut]
    if content is not None:
        path.write_bytes(content)
    line = error_line(run("demo", path))
    assert str(path) in line
    assert cause in line.replace(str(path), "")


def test_unusable_directory_gets_one_line(run, tmp_path, monkeypatch):
    assert "holds no Zarr array" in error_line(run("demo", tmp_path))
    zarr = pytest.importorskip("zarr")
    zarr.open_group(tmp_path).create_array("heights", data=table(), chunks=(96, 40))
    assert "Zarr group: give the path of an array in it (it has heights)" in error_line(
        run("demo", tmp_path)
    )
    os.truncate(tmp_path / "heights/c/0/0", 100)
    assert "cannot read" in error_line(run("demo", tmp_path / "heights"))
    monkeypatch.setitem(sys.modules, "zarr", None)
    assert "dask-devbuf[zarr]" in error_line(run("demo", tmp_path / "heights"))


def state(client):
    workers = db.report(client).to_dict()
    return (
        {
            address: (w["backend"], w["route_reason"], w["pool"]["limit"])
            for address, w in workers.items()
        },
        client.run(lambda dask_worker: (sorted(dask_worker.plugins), dask_worker.status.name)),
        sorted(client.cluster.scheduler.plugins),
        sorted(client.cluster.scheduler.worker_plugins),
    )


def test_workers_own_plugin_is_used_as_it_is(run, client, small):
    def agents():
        return client.run(lambda dask_worker: id(dask_worker.handlers["devbuf_status"]))

    before = agents()
    with dask.config.set({"devbuf.backend": "host"}):
        result = run("demo", small, "--scheduler", client.scheduler.address)
    assert "simulated backend" in result.output
    assert agents() == before


def test_options_hold_for_the_run_only(run, client, small):
    before = state(client)
    result = run("demo", small, "--scheduler", client.scheduler.address, "--backend", "host")
    assert "host backend" in result.output
    assert "direct  64.00 MiB" in result.output
    assert state(client) == before


def test_option_that_cannot_work_is_named_and_undone(run, client, small):
    before = state(client)
    line = error_line(
        run("demo", small, "--scheduler", client.scheduler.address, "--route", "direct")
    )
    assert re.search(r"worker \d: route='direct' cannot work", line)
    assert eventually(lambda: state(client) == before)


def test_plugin_is_only_lent_to_a_cluster_that_lacks_it(run, bare, small):
    before = state(bare)
    assert "matches NumPy" in run("demo", small, "--scheduler", bare.scheduler.address).output
    assert state(bare) == before
    assert eventually(lambda: not bare.cluster.scheduler.tasks)


def test_dead_address_gets_one_line(run, small, dead_address):
    line = error_line(run("demo", small, "--scheduler", dead_address))
    assert f"cannot connect to {dead_address}" in line


def test_unusable_flags_get_one_line(run, small):
    assert "address is empty" in error_line(run("demo", small, "--scheduler", ""))
    result = run("demo", "--scheduler", "", "--protocol", "ucx")
    assert result.exit_code == 2
    assert "--protocol is for a local cluster" in result.stderr


@pytest.mark.parametrize(("is_terminal", "draws"), [(True, 5), (False, 1)])
def test_bar_moves_only_on_a_terminal(capsys, monkeypatch, is_terminal, draws):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    assert list(terminal.progress("Load", "abc")) == ["a", "b", "c"]
    printed = capsys.readouterr().out
    assert (printed.count("Load"), printed.count("\n")) == (draws, 1)
    assert "3/3" in printed


def test_entry_point_loads_nothing_heavy():
    program = "import sys, dask_devbuf._cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"dask.array", "bokeh.models", "cupy", "zarr", "dask_cuda"} & set(loaded)
