"""Runs the GPU tests, each file in a process of its own, so that a hang costs only that file."""

from __future__ import annotations

import os
import re
import shutil
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from benchmarks.gpu_check.jobs import NO_TIME, POLL_SECONDS, Job
from benchmarks.gpu_check.record import Record
from benchmarks.harness import Settings

PYTEST = ["-p", "no:cacheprovider", "--color=no"]
ENVIRONMENT = {"DEVBUF_REQUIRE": "gpu,ucx", "PYTEST_ADDOPTS": ""}
COLLECTION_SECONDS = 60
FILE_SECONDS = 240
#: These leave `pool_limit` to itself, and so take most of the card. They run one at a time.
WHOLE_CARD = (
    "tests/worker/test_cuda.py",
    "tests/worker/test_plugin.py",
    "tests/workflows/test_without_cupy.py",
    "tests/cli/",
    "tests/test_examples.py",
)
#: What a card is likeliest to treat otherwise than the stand-in does comes first.
FIRST = ("tests/backends/", "tests/kernels/", "tests/worker/", "tests/device/", "tests/comm/")

#: By tool, the tests of kernels that it watches.
SANITIZED = {
    "memcheck": ["tests/kernels/cuda/test_shapes.py", "tests/kernels/test_copying.py"],
    "racecheck": ["tests/kernels/cuda/test_shapes.py"],
}
#: With no pool each array is an allocation of its own, whose bounds the sanitizer knows.
WITHOUT_A_POOL = (
    "import sys, cupy, pytest; cupy.cuda.set_allocator(None); sys.exit(pytest.main(sys.argv[1:]))"
)


def run_tests(record: Record, settings: Settings, deadline: float, *, whole_card: bool) -> None:
    selection = ["-m", "gpu"] if settings.backend == "cuda" else ["-k", settings.backend]
    command = [sys.executable, "-m", "pytest", *PYTEST, *selection]
    limit = min(deadline, time.monotonic() + COLLECTION_SECONDS)
    with Job([*command, "--co", "-q"], record.log("collect.log"), limit, ENVIRONMENT) as job:
        job.wait()
    counts = Counter(re.findall(r"^(\S+\.py)::", job.log.read_text(), re.MULTILINE))
    files = [file for file in counts if file.startswith(WHOLE_CARD) == whole_card]
    order = WHOLE_CARD if whole_card else FIRST
    files.sort(key=lambda file: [*map(file.startswith, order), True].index(True))
    results = record.part["tests"] = {file: _result(counts[file], None) for file in files}
    if job.exit_code != 0:
        results["collection"] = _result(0, job)
    record.save()

    at_once = 1 if whole_card else min(6, max(1, (os.cpu_count() or 1) // 3))
    failed = []
    for file, job in _run_files(command, files, at_once, record, ".log", deadline):
        results[file] = _result(counts[file], job)
        failed += [file] if job.exit_code and at_once > 1 else []
        record.save()
    # Files that run together can take the card's memory from each other.
    for file, job in _run_files(command, failed, 1, record, ".alone.log", deadline):
        if job.exit_code == 0:
            results[file] = _result(counts[file], job) | {"only_alone": True}
            record.save()


def _run_files(
    command: list[str],
    files: Sequence[str],
    at_once: int,
    record: Record,
    suffix: str,
    deadline: float,
) -> Iterator[tuple[str, Job]]:
    """Each file with its job, as that ends. None starts after the deadline."""
    waiting, running = list(files), dict[str, Job]()
    with ExitStack() as stack:
        while running or (waiting and time.monotonic() < deadline):
            while waiting and len(running) < at_once and (now := time.monotonic()) < deadline:
                file = waiting.pop(0)
                log = record.log(file.replace("/", ".") + suffix)
                limit = min(deadline, now + FILE_SECONDS)
                job = Job([*command, "-v", file], log, limit, ENVIRONMENT)
                running[file] = stack.enter_context(job)
            time.sleep(POLL_SECONDS)
            for file in [file for file, job in running.items() if not job.running()]:
                yield file, running.pop(file)


def run_sanitizer(record: Record, settings: Settings, deadline: float) -> None:
    program = shutil.which("compute-sanitizer")
    if not program or settings.backend != "cuda":
        record.part["skipped"] = "needs CUDA" if program else "compute-sanitizer is not installed"
        return
    results = record.part["tests"] = {tool: _result(0, None) for tool in SANITIZED}
    for done, (tool, files) in enumerate(SANITIZED.items()):
        if (now := time.monotonic()) >= deadline:
            break
        # CuPy makes calls that it expects to fail, which is no fault of a kernel.
        command = [program, "--tool", tool, "--error-exitcode", "9", "--report-api-errors", "no"]
        command += [sys.executable, "-c", WITHOUT_A_POOL, *PYTEST, "-v", "-m", "gpu", *files]
        limit = now + (deadline - now) / (len(SANITIZED) - done)
        with Job(command, record.log(f"{tool}.log"), limit, ENVIRONMENT) as job:
            job.wait()
        results[tool] = _result(0, job)
        record.save()


def _result(tests: int, job: Job | None) -> dict[str, Any]:
    text = job.log.read_text(errors="replace") if job else ""
    found = Counter(re.findall(r"^\S+\.py::.* (PASSED|FAILED|ERROR|SKIPPED)\b", text, re.MULTILINE))
    code = job.exit_code if job else None
    return {
        "tests": tests or found.total(),
        "passed": found["PASSED"],
        "failed": found["FAILED"] + found["ERROR"],
        "skipped": found["SKIPPED"],
        "problem": NO_TIME if code is None else f"exit code {code}" if code else None,
        "log": job.log.name if job else None,
    }
