import json
import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pytest
from click.testing import CliRunner

from benchmarks import __main__ as command_line
from benchmarks import cases, one_chunk, output, summary, timing, turns, unchanged
from benchmarks.harness import ROOT, Case, Measurement, Settings, Side
from benchmarks.programs import FOR_STOCK_CUDA, MORE_PROGRAMS
from tests import forking
from tests.clusters import cluster_client
from tests.support import count_task

pytestmark = pytest.mark.slow

TINY = Settings(size=60, chunk=20, repeats=1)


def test_a_small_run_compares_results_and_writes_json_and_a_plot(tmp_path):
    pytest.importorskip("matplotlib")
    pytest.importorskip("numexpr")
    program = "small-chunks/index-small"
    names = ["chain", "transpose", "allgather", "transfer", "pool-hit", program]
    options = ["--backend", "host", "--size", "90", "--repeats", "1", "--out", tmp_path]
    command = [sys.executable, "-m", "benchmarks", "movement", *names, *options]
    subprocess.run(command, cwd=ROOT, check=True, timeout=200, env=forking.environment())
    record = json.loads((tmp_path / "benchmarks.json").read_text())
    sides = {case["name"]: case["sides"] for case in record["cases"]}
    assert set(sides) == {"stencil", "rechunk", *names}
    ran = [side for case in sides.values() for side in case if side["skipped"] != "needs numba"]
    assert all(side["agrees"] for side in ran)
    ours, stock = sides[program]
    assert set(ours["kernels"]["last"]) == {"tasks", "compiled", "compile_seconds", "unfused"}
    assert stock["kernels"] == {}
    assert (tmp_path / "benchmarks.png").stat().st_size


def compare(ours, theirs, **options):
    case = Case("c", "", Side("ours", None), [Side("stock", None)], **options)
    found = {
        ("c", "ours"): Measurement([1.0], [ours]),
        ("c", "stock"): Measurement([2.0], [theirs]),
    }
    return [summary.summarise(case, found)]


@pytest.mark.parametrize("theirs", [[6.0], [5.00001], [np.nan], [5.0, 5.0]])
def test_a_side_with_other_values_fails_the_run(theirs):
    results = compare([5.0], theirs)
    assert not summary.succeeded(results)
    assert "the results differ" in output.results_table(results)


def test_sides_may_share_a_nan_and_differ_by_the_cases_tolerance():
    assert summary.succeeded(compare([5.0, np.nan], [5.00001, np.nan], tolerance=1e-5))


def test_fingerprint_notices_a_value_a_place_a_nan_and_a_dtype():
    chunk = np.array([[1.0, -1.0, 0.0], [0.0, np.nan, 2.0]])
    others = chunk * 1.001, chunk[::-1], chunk[:, ::-1], np.nan_to_num(chunk), chunk.astype("f4")
    original = unchanged.fingerprint(chunk)
    assert unchanged.fingerprint(np.asfortranarray(chunk)) == pytest.approx(original)
    assert all(unchanged.fingerprint(other) != pytest.approx(original) for other in others)


def test_only_the_mean_of_a_whole_group_is_judged():
    def mean(measured):
        found = {}
        for case, seconds in zip(unchanged.WARM, measured, strict=False):
            found[case.name, "dask-devbuf"] = Measurement([1.0], [[0]])
            found[case.name, "stock"] = Measurement([seconds], [[0]])
        results = [summary.summarise(case, found) for case in unchanged.WARM]
        return output.means_table(summary.geometric_means(results, cases.CASES)).splitlines()[1]

    assert " ".join(mean([2, 8]).split()) == "programs stock 2 of 9 4"
    assert mean([2, 8, *[4] * 7]).endswith("floor 3.5 met, goal 5 MISSED")


@pytest.mark.parametrize("kind", MORE_PROGRAMS)
def test_each_further_program_is_lazy_and_gives_finite_values(kind):
    pytest.importorskip("xarray")
    with dask.config.set(scheduler="synchronous"):
        x, y = dask.persist(*unchanged.Inputs(True, "usual", kind).lazy(TINY))
        for name, program in MORE_PROGRAMS[kind].items():
            result = program(x, y)
            assert isinstance(result, da.Array), name
            assert np.isfinite(result.compute()).mean() > 0.5, name


def test_what_stock_runs_on_cuda_instead_gives_the_same_values():
    pytest.importorskip("xarray")
    x, y = unchanged.Inputs(True, "usual", "float64").lazy(TINY)
    for program, instead in FOR_STOCK_CUDA.items():
        found = dask.compute(program(x, y), instead(x, y), scheduler="synchronous")
        np.testing.assert_array_equal(*found, strict=True)


@pytest.mark.parametrize("case", one_chunk.CASES[2:], ids=lambda case: case.name)
def test_a_kernel_on_one_chunk_is_compared_with_numpy(case):
    with dask.config.set({"devbuf.backend": "host"}):
        found = {(case.name, s.label): timing.measure_alone(s, TINY) for s in case.sides}
    assert summary.succeeded([summary.summarise(case, found)])


def test_a_side_whose_library_is_missing_is_skipped_and_says_so():
    case = Case("c", "", Side("ours", None, needs="no_such_library"), [])
    results = [summary.summarise(case, dict(turns.run_cases("", [case], TINY, rounds=1)))]
    assert summary.succeeded(results)
    assert "skipped: needs no_such_library" in output.results_table(results)


def test_a_first_run_is_refused_once_a_kernel_has_run():
    side = unchanged.COLD[0].ours
    in_process = {"processes": False, "host": "127.0.0.1", "protocol": "tcp"}
    with cluster_client("host", fuse="always", **in_process) as client:
        bench = timing.Bench(client, TINY)
        assert len(bench.measure_first_run(side).seconds) == 1
        client.run(count_task, compile_seconds=0.1)
        with pytest.raises(RuntimeError, match="not its first"):
            bench.measure_first_run(side)


def test_an_interrupted_run_keeps_what_had_finished(tmp_path, monkeypatch):
    def interrupted(*arguments):
        yield ("programs/std", "stock"), Measurement([2.0], [[1.0]])
        yield ("programs/std", "dask-devbuf"), Measurement([1.0], [[1.0]])
        raise KeyboardInterrupt

    monkeypatch.setattr(command_line, "run_cases", interrupted)
    monkeypatch.setattr("signal.signal", lambda *arguments: None)
    arguments = ["programs", "--backend", "host", "--out", str(tmp_path)]
    result = CliRunner().invoke(command_line.main, arguments)
    assert result.exit_code == 1
    assert "programs/std, stock: 2 s" in result.output
    (mean,) = json.loads((tmp_path / "benchmarks.json").read_text())["means"]
    assert (mean["measured"], mean["ratio"]) == (1, 2)


def test_a_group_for_another_backend_is_refused(monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *arguments: None)
    result = CliRunner().invoke(command_line.main, ["card-chunks", "--backend", "host"])
    assert "card-chunks cannot run on the host backend" in result.stderr
