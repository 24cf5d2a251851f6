"""``make gpu-check``, rehearsed so that no time on a GPU goes on a slip."""

import json
import re
import subprocess
import sys
import time

import psutil
import pytest

from benchmarks import gpu_check
from benchmarks.gpu_cases import CASES, SETUPS, Setup
from benchmarks.gpu_jobs import Job
from benchmarks.harness import ROOT, Settings
from tests.support import eventually, missing_for

pytestmark = pytest.mark.slow


def gpu_check_command(*arguments):
    command = [sys.executable, "-m", "benchmarks.gpu_check", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.ucx
def test_the_rehearsal_runs_our_side_of_every_row_and_shows_no_figure(tmp_path):
    done = gpu_check_command("--backend", "simulated", "--out", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    record = json.loads((tmp_path / "gpu-check.json").read_text())
    assert record["rehearsal"] and record["succeeded"]
    assert sum(file["passed"] for file in record["tests"]) == record["tests"][0]["tests"] > 0
    ran = {(c["name"], s["label"]) for c in record["cases"] for s in c["sides"] if s["seconds"]}
    assert ran == {key for key, setup in SETUPS.items() if not setup.stock}
    table = done.stdout.splitlines()[-len(SETUPS) :]
    assert all(row.endswith((" ran", "needs CUDA")) and " ms" not in row for row in table)


def test_a_stock_turn_does_not_import_the_product():
    script = "import sys, benchmarks.gpu_turn; sys.exit('dask_devbuf' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0


def test_without_a_gpu_it_says_so(tmp_path):
    if not missing_for("gpu"):
        pytest.skip("there is a GPU")
    done = gpu_check_command("--out", tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert missing_for("gpu") in done.stderr


def test_a_job_that_hangs_is_killed_with_its_children(tmp_path):
    script = "import os, time; print(os.fork() or '', end=''); time.sleep(600)"
    with Job(["-S", "-c", script], tmp_path / "log", time.monotonic() + 60) as job:
        child = psutil.Process(int(eventually(job.log.read_text)))
        job.deadline = 0
        job.wait()
    assert job.exit_code is None
    assert eventually(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


def test_a_file_of_tests_that_hangs_or_fails_does_not_stop_the_others(tmp_path, monkeypatch):
    bodies = {"a": "open('hung', 'w').close(); time.sleep(600)", "b": "assert False", "c": "pass"}
    bodies["d"] = "assert open('tries', 'a').tell() or open('tries', 'w').write('1') == 0"
    for name, body in bodies.items():
        (tmp_path / f"test_{name}.py").write_text(f"import time\ndef test_it(): {body}")

    class Impatient(Job):
        def running(self):
            if "test_a" in self.log.name and (tmp_path / "hung").exists():
                self.deadline = 0
            return super().running()

    monkeypatch.setattr(gpu_check, "Job", Impatient)
    monkeypatch.setattr("benchmarks.gpu_jobs.ROOT", tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr("os.cpu_count", lambda: 6)
    found = gpu_check.run_tests([], tmp_path, time.monotonic() + 100)
    assert [(file["passed"], file["failed"], file["problem"]) for file in found] == [
        (0, 0, "out of time"),
        (0, 1, "exit code 1"),
        (1, 0, None),
        (1, 0, None),
    ]
    assert [file["only_alone"] for file in found] == [False, False, False, True]


def test_sides_after_a_hang_or_a_failure_get_a_new_cluster(tmp_path, monkeypatch):
    turns = iter([[{}, {"seconds": [1.0]}], [{}, {"errors": ["Boom()"]}], [{}, {"seconds": [2.0]}]])
    monkeypatch.setattr(gpu_check, "_turn", lambda *args: next(turns))
    sides = [("case", label) for label in "abcd"]
    found = gpu_check._measure(Setup(False), sides, Settings(), tmp_path, time.monotonic() + 60)
    assert [found[side].seconds for side in sides] == [[1], [], [], [2]]
    assert [len(found[side].errors) for side in sides] == [0, 1, 1, 0]


def test_once_the_time_is_up_nothing_starts_and_every_row_says_so(tmp_path):
    cases = gpu_check.run_benchmarks(Settings("cuda"), tmp_path, time.monotonic())
    assert [case["name"] for case in cases] == [case.name for case in CASES]
    assert all(side["errors"] == ["out of time"] for case in cases for side in case["sides"])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "seconds, check, verdict",
    [(3.0, 1.0, "met"), (1.0, 1.0, "MISSED"), (3.0, 2.0, "FAILED: the results differ")],
)
def test_the_table_judges_a_ratio_by_its_target(tmp_path, monkeypatch, seconds, check, verdict):
    def turn(task, order, *args):
        line = (seconds, check) if order["setup"].stock else (1.0, 1.0)
        return [{}, *({"seconds": [line[0]], "checks": [[line[1]]]} for _ in order["sides"])]

    monkeypatch.setattr(gpu_check, "_turn", turn)
    cases = gpu_check.run_benchmarks(Settings("cuda"), tmp_path, time.monotonic() + 60)
    record = {"rehearsal": False, "device": "", "commit": "", "seconds": 0, "tests": []}
    summary = gpu_check.summary({**record, "cases": cases})
    assert summary.endswith(verdict)
    means = re.findall(r"^(\S+) +dask-cuda +9 of 9 +(\S+)$", summary, re.MULTILINE)
    expected = [(group, f"{seconds:g}") for group in ("auto-chunks", "card-chunks")]
    assert means == (expected if check == 1 else [])
