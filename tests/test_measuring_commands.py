"""The commands behind the figures of docs/memory.md and docs/monitoring.md, at small sizes."""

import re
import subprocess
import sys

import pytest

from benchmarks import soak
from benchmarks.harness import ROOT
from tests import forking

pytestmark = pytest.mark.slow


def run(module, *arguments):
    command = [sys.executable, "-m", f"benchmarks.{module}", *arguments]
    options = {"cwd": ROOT, "env": forking.environment(), "timeout": 200}
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_jobs_on_twenty_times_the_pools_are_right_and_a_result_is_spilled_once():
    done = run("pressure", "--side=2560", "--threads=8", "--pool-mib=16", "--buffers=100")
    assert done.returncode == 0, done.stderr
    assert "right with 8 threads" in done.stdout
    assert 1 <= float(re.search(r"spills (\S+) times", done.stdout)[1]) <= 1.2
    assert done.stdout.count("longest stall") == 3


def test_a_round_of_the_soak_gives_right_results():
    done = run("soak", "--seconds=1")
    assert done.returncode == 0, done.stderr
    assert "all results right" in done.stdout


def test_the_cost_of_a_page_is_measured_on_a_replayed_cluster():
    pytest.importorskip("bokeh")
    done = run("page_cost", "--workers=40", "--seconds=1", "--jobs=1", "--rounds=1")
    assert done.returncode == 0, done.stderr
    assert re.search(r"^ +40( +-?[\d.]+%){4}$", done.stdout, re.MULTILINE)


def test_growth_is_judged_after_the_first_quarter():
    samples = [dict.fromkeys(soak.SLACK, size) for size in (0, 1, 10, 12, 50, 50, 20, 22)]
    assert soak.growth(samples)["rss"] == [11, 21]
