"""How time, memory and graphs grow with the work."""

from __future__ import annotations

import pickle
import time
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np
from distributed import wait

import dask_devbuf as db
import dask_devbuf.array as dba
from benchmarks import arrays
from benchmarks.clusters import open_client
from benchmarks.harness import Settings
from benchmarks.summary import summarise
from benchmarks.turns import run_cases


def data_growth(settings: Settings) -> list[dict[str, Any]]:
    """Each operation on a tenth of the data and on all of it, in chunks of the same bytes."""
    found = []
    for share in (0.1, 1):
        size = round(settings.size * share**0.5)
        for names, chunk in (
            (("chain", "stencil", "transpose"), settings.chunk),
            (("rechunk",), settings.chunk * settings.size // size),
        ):
            cases = [replace(case, others=[]) for case in arrays.CASES if case.name in names]
            scaled = replace(settings, size=size, chunk=chunk)
            measured = dict(run_cases(arrays.__name__, cases, scaled, rounds=1))
            for case in cases:
                (ours,) = summarise(case, measured)["sides"]
                row = {"operation": case.name, "data_bytes": size * size * 8}
                found.append({**row, "seconds": ours.get("median"), "peak_rss": ours["peak_rss"]})
    return sorted(found, key=lambda row: row["operation"])


def rechunk_memory(settings: Settings) -> list[dict[str, Any]]:
    """The pools' peaks during a rechunk, added up, as a multiple of input plus output."""
    found = []
    for persisted in (True, False):
        with open_client(settings, stock=False, protocol=settings.protocol) as client:
            rows = settings.chunk // 5
            x = dba.asarray(
                da.random.default_rng(0).random((settings.size,) * 2, chunks=(rows, -1))
            )
            if persisted:
                wait(x := x.persist())
            wait(result := dba.rechunk(x, (-1, rows)).persist())
            workers = db.report(client).to_dict().values()
            found.append(
                {
                    "input": "persisted" if persisted else "lazy",
                    "peak_over_in_and_out": sum(w["pool"]["peak"] for w in workers) / 2 / x.nbytes,
                    "sent_over_input": sum(sum(w["sent"].values()) for w in workers)
                    / result.nbytes,
                }
            )
    return found


def graph_growth(settings: Settings, most: int) -> list[dict[str, Any]]:
    """Graphs for a tenth of *most* chunks and for all of them, built for a live cluster."""
    found = []
    with open_client(settings, stock=False, protocol=settings.protocol):
        for count in (most // 10, most):
            side = round(count**0.5)
            square = da.zeros((side * 2000,) * 2, chunks=2000)
            rows = da.zeros((count * 10,) * 2, chunks=(10, -1))
            for name, build, args in (
                ("elementwise", dba.elementwise, (np.add, square, square.T)),
                ("stencil", dba.stencil, (arrays.five_point, square, 1)),
                ("rechunk", dba.rechunk, (rows, (-1, 10))),
            ):
                start = time.perf_counter()
                result = build(*args)
                graph = dict(result.dask)
                seconds = time.perf_counter() - start
                row = {"operation": name, "chunks": result.npartitions, "tasks": len(graph)}
                found.append({**row, "graph_bytes": len(pickle.dumps(graph)), "seconds": seconds})
    return sorted(found, key=lambda row: row["operation"])
