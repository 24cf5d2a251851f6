"""The benchmarks' one command."""

from __future__ import annotations

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
import dask

from benchmarks import cases, output, scaling
from benchmarks.harness import Settings, run_cases, succeeded
from dask_devbuf import DeviceContext

NAMES = [*(case.name for case in cases.CASES), "scaling"]


@click.command(context_settings={"show_default": True})
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option("--backend", default="auto", type=click.Choice(["auto", "cuda", "host", "simulated"]))
@click.option("--protocol", default="tcp", type=click.Choice(["tcp", "ucx"]))
@click.option("--workers", default=Settings.workers, type=click.IntRange(2))
@click.option("--threads", default=Settings.threads, type=click.IntRange(1))
@click.option("--size", default=Settings.size, type=click.IntRange(60), help="The arrays' side.")
@click.option("--rounds", default=3, type=click.IntRange(1), help="Turns that each side gets.")
@click.option("--repeats", default=Settings.repeats, type=click.IntRange(1), help="Runs in a turn.")
@click.option("--out", default="results", type=click.Path(file_okay=False, path_type=Path))
def main(names: tuple[str, ...], backend: str, rounds: int, out: Path, **options: Any) -> None:
    """Measure the cases NAMES, or all, beside stock Dask. Fails if results differ."""
    backend = DeviceContext(backend).backend
    settings = Settings(backend, chunk=min(Settings.chunk, options["size"] // 3), **options)
    chosen = [case for case in cases.CASES if not names or case.name in names]
    results = run_cases(cases.__name__, chosen, settings, rounds)
    title = (
        f"{backend} backend, {settings.protocol}, {os.cpu_count()} cores, Dask {dask.__version__}"
    )
    if backend == "simulated":
        title += " (a rehearsal, not speed figures)"
    print(title, output.results_table(results), sep="\n")

    growth = {}
    if not names or "scaling" in names:
        growth = {
            "data": scaling.data_growth(settings),
            "rechunk_memory": scaling.rechunk_memory(settings),
            "graphs": scaling.graph_growth(
                settings, max(100, 10_000 * settings.size // Settings.size)
            ),
        }
        for rows in growth.values():
            print(
                "", output.table([list(rows[0]), *(list(row.values()) for row in rows)]), sep="\n"
            )

    out.mkdir(parents=True, exist_ok=True)
    record = {"title": title, "settings": asdict(settings), "cases": results, "scaling": growth}
    (out / "benchmarks.json").write_text(json.dumps(record, indent=1))
    output.plot(results, title, out / "benchmarks.png")
    sys.exit(0 if succeeded(results) else 1)


if __name__ == "__main__":
    main()
