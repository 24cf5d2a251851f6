"""``make gpu-check``, rehearsed so that no time on a GPU goes on a slip."""

import functools
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import tarfile
import time

import psutil
import pytest
from click.testing import CliRunner

from benchmarks.gpu_check import __main__ as command_line
from benchmarks.gpu_check import jobs, measure, merge, suites, table
from benchmarks.gpu_check.record import LOGS, RESULTS, Record
from benchmarks.gpu_check.rows import PARTS, SETUPS, Setup
from benchmarks.harness import ROOT, Settings
from tests import forking
from tests.backends import stand_in
from tests.support import eventually, missing_for, need

pytestmark = pytest.mark.slow

COMMAND = [sys.executable, "-m", "benchmarks.gpu_check"]
CUDA = Settings("cuda")


def check(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, **options)


def results_in(folder):
    return json.loads((folder / RESULTS).read_text())


def logs_in(folder):
    with tarfile.open(folder / LOGS) as archive:
        return {entry.name: archive.extractfile(entry).read().decode() for entry in archive}


def soon():
    return time.monotonic() + 100


@pytest.fixture
def record(tmp_path):
    with Record(tmp_path / "out", "abc") as record:
        record.begin({"device": "a card", "rehearsal": False})
        record.start_part("part", {})
        yield record


@pytest.mark.ucx
@pytest.mark.timeout(900)
def test_both_sides_of_every_row_run_on_the_stand_in_and_show_no_figure(tmp_path):
    need("rapids", stand_in.problem())
    parts = "--only", "smoke", "--only", "benchmarks", "--seconds", 850
    environment = forking.environment(stand_in.environment())
    done = check(*parts, "--commit", "abc", "--out", tmp_path, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    found = results_in(tmp_path)
    assert (found["rehearsal"], found["commit"]) == (True, "abc")
    assert list(found["parts"]["smoke"]["steps"].values()) == [None] * 5
    cases = [case for part in found["parts"].values() for case in part.get("cases", ())]
    sides = {(case["name"], side["label"]): side for case in cases for side in case["sides"]}
    assert {key for key, side in sides.items() if side["agrees"]} == set(SETUPS)
    assert all(
        sides[case.name, "dask-devbuf"]["kernels"]["last"]["tasks"] for case in PARTS["kernels"]
    )
    assert all(sides[case.name, "dask-devbuf"]["lag"] is not None for case in PARTS["memory"])
    assert "proved with 1 other worker" in sides["ucx", "dask-devbuf"]["report"]
    assert " ms" not in done.stdout
    assert {path.name for path in tmp_path.iterdir()} == {RESULTS, LOGS}


def test_a_killed_run_loses_nothing_and_the_next_adds_to_it(tmp_path):
    options = ["--backend", "simulated", "--commit", "abc", "--out", str(tmp_path)]

    def has_a_figure():
        parts = results_in(tmp_path)["parts"] if (tmp_path / LOGS).exists() else {}
        cases = parts.get("kernels", {}).get("cases")
        return cases and cases[0]["sides"][0]["seconds"] and "smoke/smoke.log" in logs_in(tmp_path)

    command = [*COMMAND, *options, "--only", "smoke", "--only", "benchmarks"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL) as process:
        assert eventually(has_a_figure, 200)
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    for member in filter(psutil.Process.is_running, family):
        member.send_signal(signal.SIGKILL)
    assert has_a_figure()

    done = check(*options, "--only", "sanitizer")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "smoke: passed" in done.stdout and "sanitizer: not run" in done.stdout
    assert has_a_figure()


def test_the_results_of_another_commit_are_not_mixed_in(record, tmp_path):
    with Record(tmp_path / "out", "def") as later:
        assert results_in(tmp_path / "out")["commit"] == "abc"
        record.__exit__()
        later.begin({"device": "a card"})
    assert results_in(tmp_path / "out") == {"commit": "def", "device": "a card", "parts": {}}


@pytest.fixture
def quick_check(monkeypatch, tmp_path):
    """Runs the command here, with parts that only pass or fail. It gives the exit code and file."""
    monkeypatch.setattr(signal, "signal", lambda *args: None)
    folders = (tmp_path / str(number) for number in itertools.count())

    def run(*arguments, failing=None, commit="abc"):
        def describe(record, *args):
            record.begin({"device": "a card", "rehearsal": True})

        def part(name, record, *args):
            record.part["steps"] = {"a step": "it broke" if name == failing else None}

        monkeypatch.setattr(measure, "describe_device", describe)
        for name in command_line.PARTS:
            monkeypatch.setitem(command_line.PARTS, name, functools.partial(part, name))
        options = ["--commit", commit, "--out", str(folder := next(folders))]
        done = CliRunner().invoke(command_line.main, [*arguments, *options], catch_exceptions=False)
        return done.exit_code, folder / RESULTS

    return run


@pytest.mark.parametrize(
    "failing, options, count", [("smoke", [], 1), ("smoke", ["--keep-going"], 9), ("memory", [], 9)]
)
def test_only_a_failed_smoke_test_stops_the_rest(quick_check, failing, options, count):
    code, file = quick_check(*options, failing=failing)
    assert (code, len(results_in(file.parent)["parts"])) == (1, count)


def merged(*files):
    done = CliRunner().invoke(merge.main, list(map(str, files)), catch_exceptions=False)
    return done.exit_code, done.output


def test_the_documented_commands_make_one_whole_table(quick_check):
    manual = (ROOT / "CONTRIBUTING.md").read_text()
    commands = re.findall(r"gpu_check (--only .* --seconds 540)", manual)
    files = [quick_check(*command.split())[1] for command in commands]
    code, text = merged(*files)
    assert (code, re.findall(r"^(\S+): passed", text, re.MULTILINE)) == (0, [*command_line.PARTS])
    code, text = merged(files[0], files[2])
    assert code == 1 and "In none of the files: shared-tests, whole-card-tests" in text


def test_a_later_file_replaces_a_part_but_must_be_of_the_same_commit(quick_check):
    (_, failed), (_, again) = quick_check(failing="memory"), quick_check("--only", "memory")
    assert [merged(failed, again)[0], merged(again, failed)[0]] == [0, 1]
    code, text = merged(failed, quick_check(commit="def")[1])
    assert code == 1 and "has the commit 'def'" in text


@pytest.mark.parametrize(("gib", "chunk_mib"), [(16, 98), (80, 512), (140, 512)])
def test_chunks_are_sized_for_the_card(record, gib, chunk_mib):
    record.data["memory"] = gib * 2**30
    assert command_line.settings_for(record, "cuda", None).chunk ** 2 * 8 == chunk_mib * 2**20


def test_a_stock_turn_does_not_import_the_product():
    script = "import sys, benchmarks.gpu_check.turn; sys.exit('dask_devbuf' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0


def test_without_a_gpu_it_says_so(tmp_path):
    if not missing_for("gpu"):
        pytest.skip("there is a GPU")
    done = check("--out", tmp_path, "--commit", "abc")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert missing_for("gpu") in done.stderr


def test_a_job_that_hangs_says_where_and_is_killed_with_its_children(tmp_path):
    script = (
        "import os, time\ndef stuck(): print(os.fork() or '', end=''); time.sleep(600)\nstuck()"
    )
    with jobs.Job([sys.executable, "-S", "-c", script], tmp_path / "log", soon()) as job:
        child = psutil.Process(int(eventually(job.log.read_text)))
        job.deadline = 0
        job.wait()
    assert job.exit_code is None
    assert "stuck" in job.log.read_text()
    assert eventually(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


def test_a_file_of_tests_that_hangs_or_fails_does_not_stop_the_others(
    record, tmp_path, monkeypatch
):
    bodies = {"a": "open('hung', 'w').close(); time.sleep(600)", "b": "assert False", "c": "pass"}
    bodies["d"] = "assert open('tries', 'a').tell() or open('tries', 'w').write('1') == 0"
    for name, body in bodies.items():
        (tmp_path / f"test_{name}.py").write_text(f"import time\ndef test_simulated(): {body}")

    class Impatient(jobs.Job):
        def running(self):
            if "test_a" in self.log.name and (tmp_path / "hung").exists():
                self.deadline = 0
            return super().running()

    monkeypatch.setattr(suites, "Job", Impatient)
    monkeypatch.setattr(jobs, "ROOT", tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr("os.cpu_count", lambda: 6)
    suites.run_tests(record, Settings("simulated"), soon(), whole_card=False)
    found = results_in(tmp_path / "out")["parts"]["part"]["tests"].values()
    assert [(file["passed"], file["failed"], file["problem"]) for file in found] == [
        (0, 0, "out of time"),
        (0, 1, "exit code 1"),
        (1, 0, None),
        (1, 0, None),
    ]
    assert ["only_alone" in file for file in found] == [False, False, False, True]


def test_the_files_that_it_names_exist():
    named = [*suites.WHOLE_CARD, *suites.FIRST, *itertools.chain(*suites.SANITIZED.values())]
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_a_sanitizer_that_finds_a_fault_fails_its_part(record, tmp_path, monkeypatch):
    program = tmp_path / "compute-sanitizer"
    program.write_text('#!/bin/sh\necho "a.py::test PASSED"\n[ "$2" = memcheck ] || exit "$4"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    suites.run_sanitizer(record, CUDA, soon())
    record.end_part(1)
    problems = {tool: each["problem"] for tool, each in record.part["tests"].items()}
    assert problems == {"memcheck": None, "racecheck": "exit code 9"}
    assert table.has_failed(record.part)


def test_sides_after_a_hang_or_a_failure_get_a_new_cluster(record, monkeypatch):
    turns = iter([[{"seconds": [1.0]}], [{"errors": ["Boom()"]}], [{"seconds": [2.0]}]])
    monkeypatch.setattr(measure, "_turn", lambda *args: (line for line in [None, *next(turns)]))
    sides = [("case", label) for label in "abcd"]
    found = dict(measure._measure(Setup(False), sides, record, CUDA, soon()))
    assert [found[side].seconds for side in sides] == [[1], [], [], [2]]
    assert [len(found[side].errors) for side in sides] == [0, 1, 1, 0]


def test_once_the_time_is_up_nothing_starts_and_every_row_says_so(record):
    measure.run_rows("memory", record, CUDA, time.monotonic())
    cases = record.part["cases"]
    assert [case["name"] for case in cases] == [case.name for case in PARTS["memory"]]
    assert all(side["errors"] == ["out of time"] for case in cases for side in case["sides"])


def summary_of(record, monkeypatch, part, ours, stock):
    def turn(task, order, *args):
        yield from [None, *[stock if order["setup"].stock else ours] * len(order["sides"])]

    monkeypatch.setattr(measure, "_turn", turn)
    measure.run_rows(part, record, CUDA, soon())
    record.end_part(1)
    return table.summary(record.data)


ONE_SECOND = {"seconds": [1.0], "checks": [[1.0]]}


@pytest.mark.parametrize(
    "seconds, value, verdict",
    [(12.0, 1.0, "met"), (1.0, 1.0, "MISSED"), (12.0, 2.0, "FAILED: the results differ")],
)
def test_the_table_judges_a_ratio_by_its_target(record, monkeypatch, seconds, value, verdict):
    pytest.importorskip("xarray")
    stock = {"seconds": [seconds], "checks": [[value]]}
    summary = summary_of(record, monkeypatch, "programs", ONE_SECOND, stock)
    assert re.search(rf"map_overlap each step .* 10 +{verdict}$", summary, re.MULTILINE)
    means = re.findall(r"^(\S+) +dask-cuda +9 of 9 +(\S+) +floor 2.5 (\S+)$", summary, re.MULTILINE)
    expected = [(group, f"{seconds:g}", verdict) for group in ("card-chunks", "auto-chunks")]
    assert means == (expected if value == 1 else [])
    assert table.has_failed(record.part) == (value != 1)


@pytest.mark.parametrize(("lag", "verdict"), [(0.02, "lag met"), (0.2, "lag MISSED")])
def test_the_table_judges_our_lag_only(record, monkeypatch, lag, verdict):
    sides = ONE_SECOND | {"lag": lag}, ONE_SECOND | {"lag": 5.0}
    summary = summary_of(record, monkeypatch, "memory", *sides)
    assert re.findall(r"lag \w+$", summary, re.MULTILINE) == [verdict] * len(PARTS["memory"])
