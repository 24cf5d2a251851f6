"""The benchmarks' one command."""

from __future__ import annotations

import importlib.util
import json
import os
import signal
import sys
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
import dask

from benchmarks import cases, output, scaling
from benchmarks.harness import Case, Measurement, Settings
from benchmarks.summary import geometric_means, succeeded, summarise
from benchmarks.turns import Key, run_cases
from dask_devbuf import DeviceContext

GROUPS = [*cases.GROUPS, "scaling"]
NAMES = [*GROUPS, *(case.name for case in cases.CASES)]


@click.command(context_settings={"show_default": True}, epilog=f"Groups: {', '.join(GROUPS)}.")
@click.argument("names", nargs=-1, type=click.Choice(NAMES), metavar="[NAMES]...")
@click.option("--backend", default="auto", type=click.Choice(["auto", "cuda", "host", "simulated"]))
@click.option("--protocol", default="tcp", type=click.Choice(["tcp", "ucx"]))
@click.option("--workers", default=Settings.workers, type=click.IntRange(2))
@click.option("--threads", default=Settings.threads, type=click.IntRange(1))
@click.option("--size", default=Settings.size, type=click.IntRange(60), help="The arrays' side.")
@click.option(
    "--card-chunk",
    type=click.IntRange(1),
    help=f"The side of a chunk in card-chunks: {Settings.card_chunk} at the default size.",
)
@click.option("--rounds", default=1, type=click.IntRange(1), help="Turns that each side gets.")
@click.option("--repeats", default=Settings.repeats, type=click.IntRange(1), help="Runs in a turn.")
@click.option("--out", default="results", type=click.Path(file_okay=False, path_type=Path))
def main(
    names: tuple[str, ...],
    backend: str,
    card_chunk: int | None,
    rounds: int,
    out: Path,
    **options: Any,
) -> None:
    """Measure the groups and cases NAMES, or all, beside stock Dask. Fails if results differ."""
    # The turns have sessions of their own, so only unwinding stops them.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    settings = Settings(
        DeviceContext(backend).backend,
        chunk=min(Settings.chunk, options["size"] // 3),
        card_chunk=card_chunk or Settings.card_chunk * options["size"] // Settings.size,
        **options,
    )
    batches = cases.choose(names, settings.backend)
    runnable = {name for batch in batches for case in batch for name in (case.name, case.group)}
    if idle := [name for name in names if name not in runnable and name != "scaling"]:
        raise click.UsageError(f"{', '.join(idle)} cannot run on the {settings.backend} backend")
    if settings.backend == "cuda" and not importlib.util.find_spec("numba"):
        # Without it, stock workers would try for ever to fetch a chunk from each other.
        raise click.ClickException("stock Dask needs numba to move CuPy arrays: install it")

    record = {"title": _title(settings), "settings": asdict(settings)}
    record |= {"cases": [], "means": [], "scaling": {}}
    out.mkdir(parents=True, exist_ok=True)
    print(record["title"], flush=True)
    for batch in batches:
        _run_batch(batch, settings, rounds, record, out)
    if not names or "scaling" in names:
        record["scaling"] = _run_scaling(settings)
        _save(record, out)
    output.plot(record["cases"], record["title"], out / "benchmarks.png")
    sys.exit(0 if succeeded(record["cases"]) else 1)


def _title(settings: Settings) -> str:
    machine = f"{os.cpu_count()} cores, Dask {dask.__version__}"
    rehearsal = " (a rehearsal, not speed figures)" if settings.backend == "simulated" else ""
    return f"{settings.backend} backend, {settings.protocol}, {machine}{rehearsal}"


def _run_batch(
    batch: list[Case], settings: Settings, rounds: int, record: dict[str, Any], out: Path
) -> None:
    """Add *batch* to *record*, which is saved as each side finishes, and print its tables."""
    earlier, found, results = record["cases"], dict[Key, Measurement](), []
    print()
    with closing(run_cases(cases.__name__, batch, settings, rounds)) as finished:
        for key, measurement in finished:
            found[key] = measurement
            print(output.progress_line(*key, measurement), flush=True)
            results = [summarise(case, found) for case in batch]
            record["cases"] = earlier + results
            record["means"] = geometric_means(record["cases"], cases.CASES)
            _save(record, out)
    means = geometric_means(results, cases.CASES)
    tables = output.results_table(results), output.kernels_table(results), output.means_table(means)
    print(*(f"\n{table}" for table in tables if table), sep="\n", flush=True)


def _run_scaling(settings: Settings) -> dict[str, list[dict[str, Any]]]:
    growth = {
        "data": scaling.data_growth(settings),
        "rechunk_memory": scaling.rechunk_memory(settings),
        "graphs": scaling.graph_growth(settings, max(100, 10_000 * settings.size // Settings.size)),
    }
    for rows in growth.values():
        print("", output.table([list(rows[0]), *(list(row.values()) for row in rows)]), sep="\n")
    return growth


def _save(record: dict[str, Any], out: Path) -> None:
    """An interruption leaves the last whole record."""
    unfinished = out / "benchmarks.json.part"
    unfinished.write_text(json.dumps(record, indent=1))
    unfinished.replace(out / "benchmarks.json")


if __name__ == "__main__":
    main()
