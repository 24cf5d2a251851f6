"""The GPU tests and then the GPU benchmarks, within a time limit whatever hangs."""

from __future__ import annotations

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from benchmarks import output
from benchmarks.gpu_cases import CASES, FULL_SIZE, SETUPS, Setup
from benchmarks.gpu_jobs import POLL_SECONDS, Job
from benchmarks.harness import ROOT, Measurement, Settings
from benchmarks.summary import geometric_means, summarise

#: Leaves room, within eight minutes, for Python to start and for the table.
TOTAL_SECONDS = 465
TESTS_SHARE = 0.45
#: The most that one file of tests takes, and the most that a cluster's start or a side does.
FILE_SECONDS = 120
STALL_SECONDS = 60
#: A cluster may take this multiple of its share of the time left, since most need less.
OVERDRAFT = 1.5
REHEARSAL_SIZE = 320
REHEARSED_TESTS = ("-k", "simulated", "tests/backends/test_contract.py")
NO_TIME = "out of time"

Key = tuple[str, str]


def _turn(task: str, order: dict[str, Any], log: Path, deadline: float, lines: int) -> list[Any]:
    """The lines that `gpu_turn` reports, up to so many, until it ends or stalls."""
    path = log.with_suffix(".jsonl")
    path.write_text("")
    arguments = ["-m", "benchmarks.gpu_turn", task, json.dumps({**order, "output": str(path)})]
    # Both sides' workers share the first card.
    card = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    with Job(arguments, log, min(deadline, time.monotonic() + STALL_SECONDS), card) as job:
        seen = 0
        while job.running() and seen < lines:
            time.sleep(POLL_SECONDS)
            if (count := path.read_text().count("\n")) > seen:
                seen, job.deadline = count, min(deadline, time.monotonic() + STALL_SECONDS)
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def run_tests(selection: Sequence[str], logs: Path, deadline: float) -> list[dict[str, Any]]:
    """Each file in a process of its own, so that a hang or a CUDA error costs only that file."""
    pytest = ["-m", "pytest", "-p", "no:cacheprovider", "--color=no"]
    required = {"DEVBUF_REQUIRE": "gpu,ucx", "PYTEST_ADDOPTS": ""}
    limit = min(deadline, time.monotonic() + STALL_SECONDS)
    with Job([*pytest, "--co", "-q", *selection], logs / "collect.log", limit, required) as job:
        job.wait()
    tests = Counter(re.findall(r"^(\S+\.py)::", job.log.read_text(), re.MULTILINE))
    results = [] if job.exit_code == 0 else [_test_result("collection", 0, job)]

    options = [option for option in selection if not option.endswith(".py")]

    def run_files(files: Sequence[str], at_once: int, suffix: str) -> dict[str, Job]:
        waiting, jobs = list(files), dict[str, Job]()
        with ExitStack() as stack:
            while (busy := sum(job.running() for job in jobs.values())) or waiting:
                if not waiting or busy >= at_once:
                    time.sleep(POLL_SECONDS)
                    continue
                file = waiting.pop(0)
                if (now := time.monotonic()) < deadline:
                    log = logs / (file.replace("/", ".") + suffix)
                    limit = min(deadline, now + FILE_SECONDS)
                    job = Job([*pytest, "-v", *options, file], log, limit, required)
                    jobs[file] = stack.enter_context(job)
        return jobs

    at_once = min(6, max(1, (os.cpu_count() or 1) // 3))
    jobs = run_files(list(tests), at_once, ".log")
    # Files that run together can take the card's memory from each other.
    failed = [file for file, job in jobs.items() if job.exit_code and at_once > 1]
    alone = {f: job for f, job in run_files(failed, 1, ".alone.log").items() if job.exit_code == 0}
    return results + [
        _test_result(file, count, (jobs | alone).get(file)) | {"only_alone": file in alone}
        for file, count in tests.items()
    ]


def _test_result(file: str, tests: int, job: Job | None) -> dict[str, Any]:
    text = job.log.read_text(errors="replace") if job else ""
    found = Counter(re.findall(r"^\S+\.py::.* (PASSED|FAILED|ERROR|SKIPPED)\b", text, re.MULTILINE))
    code = job.exit_code if job else None
    return {
        "file": file,
        "tests": tests,
        "passed": found["PASSED"],
        "failed": found["FAILED"] + found["ERROR"],
        "skipped": found["SKIPPED"],
        "problem": NO_TIME if code is None else f"exit code {code}" if code else None,
        "log": str(job.log) if job else None,
    }


def run_benchmarks(settings: Settings, logs: Path, deadline: float) -> list[dict[str, Any]]:
    turns: defaultdict[Setup, list[Key]] = defaultdict(list)
    found: dict[Key, Measurement] = {}
    sides = {(case.name, side.label): side for case in CASES for side in case.sides}
    for key, setup in SETUPS.items():
        if setup.stock and settings.backend != "cuda":
            found[key] = Measurement(skipped="needs CUDA")
        elif reason := sides[key].reason_to_skip():
            found[key] = Measurement(skipped=reason)
        else:
            turns[setup].append(key)
    # A start counts as two sides. UCX is likeliest to hang, and so goes last.
    weights = {setup: len(turns[setup]) + 2 + 2 * setup.tight for setup in turns}
    for setup in sorted(turns, key=lambda setup: setup.protocol):
        now = time.monotonic()
        share = weights[setup] / sum(weights.values())
        del weights[setup]
        limit = now + (deadline - now) * min(1, OVERDRAFT * share)
        found |= _measure(setup, turns[setup], settings, logs, limit)
    return [summarise(case, found) for case in CASES]


def _measure(
    setup: Setup, sides: list[Key], settings: Settings, logs: Path, deadline: float
) -> dict[Key, Measurement]:
    """After a side that fails or hangs, the rest get a new cluster."""
    found, reason = dict[Key, Measurement](), NO_TIME
    name = "-".join(
        ["stock" if setup.stock else setup.route, setup.protocol] + ["tight"] * setup.tight
    )
    while (left := sides[len(found) :]) and time.monotonic() < deadline:
        print(f"{name}: {', '.join(dict.fromkeys(case for case, _ in left))}", flush=True)
        order = {"setup": setup, "settings": asdict(settings), "sides": left}
        log = logs / f"{name}.{len(found)}.log"
        lines = _turn("measure", order, log, deadline, len(left) + 1)
        if lines[:1] != [{}]:
            reason = f"no cluster: {lines[0]['error'] if lines else 'it crashed or timed out'}"
            break
        done = [Measurement(**line) for line in lines[1:]]
        if len(done) < len(left) and not (done and done[-1].errors):
            done.append(Measurement(errors=[f"crashed or timed out: see {log.name}"]))
        found |= zip(left, done, strict=False)
    return {key: found.get(key, Measurement(errors=[reason])) for key in sides}


def _problem(side: dict[str, Any]) -> str | None:
    if side["errors"]:
        return " ".join(side["errors"][0].split())[:100]
    return None if side.get("agrees", True) else "the results differ"


def _verdict(side: dict[str, Any], rehearsal: bool) -> str:
    if problem := _problem(side):
        return f"FAILED: {problem}"
    if side["skipped"]:
        return f"not run: {side['skipped']}"
    if rehearsal:
        return "ran"
    if "ratio" not in side or not side["target"]:
        return ""
    return "met" if side["ratio"] >= side["target"][0] else "MISSED"


def summary(record: dict[str, Any]) -> str:
    rehearsal, tests = record["rehearsal"], record["tests"]
    rows: list[Sequence[object]] = [("case", "side", "median", "ratio", "target", "")]
    for case in record["cases"]:
        for position, side in enumerate(case["sides"]):
            shown = side["seconds"] and not rehearsal
            rows.append(
                (
                    "" if position else case["name"],
                    side["label"],
                    f"{side['median'] * 1000:.4g} ms" if shown else "",
                    side.get("ratio", "") if shown and position else "",
                    *(side["target"] or [""]),
                    _verdict(side, rehearsal),
                )
            )
    passed, failed, skipped, total = (
        sum(file[key] for file in tests) for key in ("passed", "failed", "skipped", "tests")
    )
    means = output.means_table(geometric_means(record["cases"], CASES))
    title = f"{record['device']}, commit {record['commit']}, {record['seconds']:.0f} s"
    return "\n".join(
        [
            title + " (a rehearsal: no figures)" * rehearsal,
            f"tests: {passed} passed, {failed} failed, {skipped} skipped, of {total}",
            *(f"  FAILED {file['file']}: {file['problem']}" for file in tests if file["problem"]),
            *(f"  passed only alone: {file['file']}" for file in tests if file.get("only_alone")),
            *([means, ""] if means and not rehearsal else []),
            output.table(rows),
        ]
    )


def _commit() -> str:
    if not shutil.which("git"):
        return "unknown"
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    found = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    return found.stdout.strip() or "unknown"


@click.command(context_settings={"show_default": True})
@click.option("--backend", default="cuda", type=click.Choice(["cuda", "simulated"]))
@click.option("--only", type=click.Choice(["tests", "benchmarks"]), help="Give it all the time.")
@click.option("--seconds", default=TOTAL_SECONDS, type=click.IntRange(1), help="The time limit.")
@click.option("--size", type=click.IntRange(REHEARSAL_SIZE), help="The arrays' side.")
@click.option("--out", default="results", type=click.Path(file_okay=False, path_type=Path))
def main(backend: str, only: str | None, seconds: int, size: int | None, out: Path) -> None:
    """Test and measure the CUDA backend, or rehearse that on the simulated one.

    Fails if a test or a benchmark does, or if results differ; not for a missed target.
    """
    start, rehearsal = time.monotonic(), backend != "cuda"
    deadline = start + seconds
    # The jobs have sessions of their own, so only unwinding stops them.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    logs = (out / "gpu-check").resolve()
    logs.mkdir(parents=True, exist_ok=True)
    record: dict[str, Any] = {"rehearsal": rehearsal, "commit": _commit(), "tests": [], "cases": []}

    found = _turn("describe", {"backend": backend}, logs / "describe.log", deadline, 1)
    if not found or "error" in found[0]:
        raise click.ClickException(found[0]["error"] if found else f"no answer: see {logs}")
    record |= found[0]

    if only != "benchmarks":
        print(f"tests: their logs go to {logs}", flush=True)
        limit = deadline if only else start + seconds * TESTS_SHARE
        record["tests"] = run_tests(REHEARSED_TESTS if rehearsal else ("-m", "gpu"), logs, limit)
    if only != "tests":
        size = size or (REHEARSAL_SIZE if rehearsal else FULL_SIZE)
        settings = Settings(
            backend,
            size=size,
            chunk=size // 4,
            card_chunk=Settings.card_chunk * size // FULL_SIZE,
            card_blocks=2,
            repeats=1 if rehearsal else 2,
        )
        record |= {"settings": asdict(settings), "cases": run_benchmarks(settings, logs, deadline)}

    record["seconds"] = time.monotonic() - start
    record["succeeded"] = not any(file["problem"] for file in record["tests"]) and not any(
        _problem(side) for case in record["cases"] for side in case["sides"]
    )
    (out / "gpu-check.json").write_text(json.dumps(record, indent=1))
    print("", summary(record), sep="\n")
    sys.exit(0 if record["succeeded"] else 1)


if __name__ == "__main__":
    main()
