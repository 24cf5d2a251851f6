"""The command, and the order of its parts."""

from __future__ import annotations

import math
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import click

from benchmarks.gpu_check import measure, rows, suites, table
from benchmarks.gpu_check.record import Record
from benchmarks.harness import ROOT, Settings

#: Leaves room, within eight minutes, for Python to start and for the table.
PART_SECONDS = 465
SMOKE_SECONDS = 55
#: One array takes about this share of the card, in sixteen chunks.
ARRAY_SHARE = 0.1
LARGEST_SIZE = 32768
REHEARSAL_SIZE = 320

#: The most valuable first. Each is given the record, the settings and its deadline.
PARTS: dict[str, Callable[[Record, Settings, float], None]] = {
    "smoke": measure.run_smoke,
    "shared-tests": partial(suites.run_tests, whole_card=False),
    "whole-card-tests": partial(suites.run_tests, whole_card=True),
    "kernels": partial(measure.run_rows, "kernels"),
    "programs": partial(measure.run_rows, "programs"),
    "memory": partial(measure.run_rows, "memory"),
    "operations": partial(measure.run_rows, "operations"),
    "sanitizer": suites.run_sanitizer,
    "plumbing": partial(measure.run_rows, "plumbing"),
}
GROUPS = {"benchmarks": list(rows.PARTS), "tests": ["shared-tests", "whole-card-tests"]}


def settings_for(record: Record, backend: str, size: int | None) -> Settings:
    rehearsal = record.data["rehearsal"]
    if size is None and rehearsal:
        size = REHEARSAL_SIZE
    elif size is None:
        side = math.isqrt(int(record.data["memory"] * ARRAY_SHARE) // 8)
        size = min(LARGEST_SIZE, side // 1024 * 1024)
    # The programs' chunks are close to what the report advises, on a card of 80 GiB.
    chunks = {"chunk": size // 4, "card_chunk": size // 3 // 8 * 8, "card_blocks": 3}
    return Settings(backend, size=size, repeats=1 if rehearsal else 3, **chunks)


def _commit_of_checkout() -> str:
    if shutil.which("git"):
        command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
        if found := subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout:
            return found.strip()
    # A run on a borrowed card is worth more than its label.
    print("Git does not know this tree: name its commit with --commit.", file=sys.stderr)
    return "unknown"


@click.command(context_settings={"show_default": True})
@click.option(
    "--only",
    multiple=True,
    type=click.Choice([*PARTS, *GROUPS]),
    help=f"Run these parts, or groups of parts, within {PART_SECONDS} seconds together.",
)
@click.option("--seconds", type=click.IntRange(1), help="Another limit for the whole run.")
@click.option("--keep-going", is_flag=True, help="Go on after a failed smoke test.")
@click.option("--commit", help="What to record as the commit. By default, git is asked.")
@click.option("--out", default="results", type=click.Path(file_okay=False, path_type=Path))
@click.option("--size", type=click.IntRange(REHEARSAL_SIZE), help="The arrays' side.")
@click.option("--backend", default="cuda", type=click.Choice(["cuda", "simulated"]))
def main(
    only: tuple[str, ...],
    seconds: int | None,
    keep_going: bool,
    commit: str | None,
    out: Path,
    size: int | None,
    backend: str,
) -> None:
    """Test and measure the CUDA backend. With no card, rehearse that and show no figures.

    Fails if a test or a benchmark does, or if results differ; not for a missed target.
    """
    wanted = {part for name in only for part in GROUPS.get(name, [name])} or set(PARTS)
    deadline = time.monotonic() + (seconds or PART_SECONDS * (1 if only else len(PARTS)))
    # The jobs have sessions of their own, so only unwinding stops them.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))

    with Record(out, commit or _commit_of_checkout()) as record:
        if problem := measure.describe_device(record, backend, deadline):
            raise click.ClickException(problem)
        settings = settings_for(record, backend, size)
        failed = False
        for name in filter(wanted.__contains__, PARTS):
            start = time.monotonic()
            print(f"== {name}", flush=True)
            record.start_part(name, asdict(settings))
            limit = SMOKE_SECONDS if name == "smoke" else PART_SECONDS
            PARTS[name](record, settings, min(deadline, start + limit))
            record.end_part(time.monotonic() - start)
            failed |= table.has_failed(record.part)
            if failed and name == "smoke" and not keep_going and len(wanted) > 1:
                print("The smoke test has failed, so nothing else runs without --keep-going.")
                break
    print("", table.summary(record.data), sep="\n")
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
