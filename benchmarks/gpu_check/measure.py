"""Has `turn` do its work in other processes, and records each answer as it comes."""

from __future__ import annotations

import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.jobs import NO_TIME, POLL_SECONDS, Job
from benchmarks.gpu_check.record import Record
from benchmarks.gpu_check.rows import PARTS, SETUPS, Setup
from benchmarks.harness import Measurement, Settings
from benchmarks.summary import summarise

#: The most that a cluster's start, or one side, may take.
STALL_SECONDS = 90
#: A cluster may take this multiple of its share of the time left, since most need less.
OVERDRAFT = 1.5

Key = tuple[str, str]


def _turn(task: str, order: dict[str, Any], log: Path, deadline: float) -> Iterator[Any]:
    """The lines that `turn` reports, until it ends or stalls. Closing this kills it."""
    path = log.with_suffix(".jsonl")
    path.write_text("")
    argument = json.dumps({**order, "output": str(path)})
    command = [sys.executable, "-m", "benchmarks.gpu_check.turn", task, argument]
    # Both sides' workers share the first card.
    card = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    with Job(command, log, min(deadline, time.monotonic() + STALL_SECONDS), card) as job:
        seen, running = 0, True
        while running:
            time.sleep(POLL_SECONDS)
            running = job.running()
            for line in path.read_text().split("\n")[seen:-1]:
                seen, job.deadline = seen + 1, min(deadline, time.monotonic() + STALL_SECONDS)
                yield json.loads(line)


def describe_device(record: Record, backend: str, deadline: float) -> str | None:
    """Begin the record with the device and the libraries; or say why there is none."""
    log = record.log("describe.log")
    with closing(_turn("describe", {"backend": backend}, log, deadline)) as lines:
        found = next(lines, None)
    if found is None or "error" in found:
        return found["error"] if found else f"the device gave no answer:\n{log.read_text()}"
    record.begin(found)
    return None


def run_smoke(record: Record, settings: Settings, deadline: float) -> None:
    log, order = record.log("smoke.log"), {"settings": asdict(settings)}
    steps = record.part["steps"] = {}
    with closing(_turn("smoke", order, log, deadline)) as lines:
        names = next(lines, ["importing the package"])
        for name in names:
            steps[name] = problem = next(lines, f"crashed or timed out: see {log.name}")
            print(f"{name}: {problem or 'ok'}", flush=True)
            record.save()
            if problem:
                break


def run_rows(part: str, record: Record, settings: Settings, deadline: float) -> None:
    turns: defaultdict[Setup, list[Key]] = defaultdict(list)
    found: dict[Key, Measurement] = {}
    for case in PARTS[part]:
        for side in case.sides:
            key = case.name, side.label
            if SETUPS[key].stock and settings.backend != "cuda":
                found[key] = Measurement(skipped="needs CUDA")
            elif reason := side.reason_to_skip():
                found[key] = Measurement(skipped=reason)
            else:
                turns[SETUPS[key]].append(key)

    def save() -> None:
        record.part["cases"] = [summarise(case, found) for case in PARTS[part]]
        record.save()

    save()
    # A start counts as two sides. UCX is likeliest to hang, and so goes last.
    weights = {setup: len(sides) + 2 for setup, sides in turns.items()}
    for setup in sorted(turns, key=lambda setup: setup.protocol):
        now = time.monotonic()
        share = weights[setup] / sum(weights.values())
        del weights[setup]
        limit = now + (deadline - now) * min(1, OVERDRAFT * share)
        for key, measurement in _measure(setup, turns[setup], record, settings, limit):
            found[key] = measurement
            save()


def _measure(
    setup: Setup, sides: list[Key], record: Record, settings: Settings, deadline: float
) -> Iterator[tuple[Key, Measurement]]:
    """After a side that fails or hangs, the rest get a new cluster."""
    left, reason = list(sides), NO_TIME
    while left and time.monotonic() < deadline:
        print(f"{setup.name}: {', '.join(dict.fromkeys(case for case, _ in left))}", flush=True)
        order = {"setup": setup, "settings": asdict(settings), "sides": list(left)}
        order["rehearsal"] = record.data["rehearsal"]
        log = record.log(f"{setup.name}.{len(sides) - len(left)}.log")
        with closing(_turn("measure", order, log, deadline)) as lines:
            if problem := next(lines, "it crashed or timed out"):
                reason = f"no cluster: {problem}"
                break
            while left:
                line = next(lines, {"errors": [f"crashed or timed out: see {log.name}"]})
                yield left.pop(0), Measurement(**line)
                if line.get("errors"):
                    break
    for key in left:
        yield key, Measurement(errors=[reason])
