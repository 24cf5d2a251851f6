import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import harness, output


def test_a_small_run_compares_results_and_writes_json_and_a_plot(tmp_path):
    pytest.importorskip("matplotlib")
    pytest.importorskip("numexpr")
    names = ["chain", "stencil", "rechunk", "transpose", "allgather", "transfer", "pool-hit"]
    options = ["--backend", "host", "--size", "90", "--rounds", "1", "--repeats", "1"]
    command = [sys.executable, "-m", "benchmarks", *names, *options, "--out", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parent.parent, check=True, timeout=200)
    cases = json.loads((tmp_path / "benchmarks.json").read_text())["cases"]
    assert {case["name"] for case in cases} == set(names)
    assert all(side["agrees"] for case in cases for side in case["sides"])
    assert (tmp_path / "benchmarks.png").stat().st_size


def test_a_side_with_other_values_fails_the_run():
    case = harness.Case("c", "", harness.Side("ours", None), [harness.Side("stock", None)])
    found = {
        ("c", "ours"): harness.Measurement([1.0], [[5.0]]),
        ("c", "stock"): harness.Measurement([2.0], [[6.0]]),
    }
    results = [harness._summarise(case, found)]
    assert not harness.succeeded(results)
    assert "the results differ" in output.results_table(results)
