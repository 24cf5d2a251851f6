"""The record of a check, for people."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks import output
from benchmarks.gpu_check.rows import CASES
from benchmarks.summary import geometric_means

#: The longest that our workers' event loops should stand still, in seconds.
MOST_LAG = 0.1

Json = dict[str, Any]


def has_failed(part: Json) -> bool:
    sides = (side for case in part.get("cases", ()) for side in case["sides"])
    files = part.get("tests", {}).values()
    problems = *part.get("steps", {}).values(), *map(_problem, sides)
    return part["seconds"] is None or any(problems) or any(file["problem"] for file in files)


def summary(record: Json) -> str:
    rehearsal = record["rehearsal"]
    title = f"{record['device']}, commit {record['commit']}"
    lines = [title + " (a rehearsal: no figures)" * rehearsal]
    for name, part in record["parts"].items():
        took = "did not end" if part["seconds"] is None else f"{part['seconds']:.0f} s"
        outcome = "FAILED" if has_failed(part) else "passed"
        if "skipped" in part:
            outcome = f"not run: {part['skipped']}"
        lines += ["", f"{name}: {outcome}, {took}", *_lines_of(part, rehearsal)]
    return "\n".join(lines)


def _lines_of(part: Json, rehearsal: bool) -> Iterator[str]:
    for step, problem in part.get("steps", {}).items():
        if problem:
            yield f"  FAILED {step}: {problem}"
    if files := part.get("tests"):
        passed, failed, skipped, total = (
            sum(file[key] for file in files.values())
            for key in ("passed", "failed", "skipped", "tests")
        )
        yield f"  {passed} passed, {failed} failed, {skipped} skipped, of {total}"
        for name, file in files.items():
            if file["problem"]:
                yield f"  FAILED {name}: {file['problem']}"
            elif file.get("only_alone"):
                yield f"  passed only alone: {name}"
    if cases := part.get("cases"):
        yield output.table(list(_rows(cases, rehearsal)))
        if not rehearsal and (means := geometric_means(cases, CASES)):
            yield output.means_table(means)


def _rows(cases: list[Json], rehearsal: bool) -> Iterator[Sequence[object]]:
    yield "case", "side", "median", "lag", "ratio", "target", ""
    for case in cases:
        for position, side in enumerate(case["sides"]):
            shown = side["seconds"] and not rehearsal
            yield (
                "" if position else case["name"],
                side["label"],
                f"{side['median'] * 1000:.4g} ms" if shown else "",
                f"{side['lag'] * 1000:.0f} ms" if shown and side["lag"] is not None else "",
                side.get("ratio", "") if shown and position else "",
                side["target"][0] if side["target"] else "",
                _verdict(side, rehearsal, is_ours=not position),
            )


def _problem(side: Json) -> str | None:
    if side["errors"]:
        return " ".join(side["errors"][0].split())[:100]
    return None if side.get("agrees", True) else "the results differ"


def _verdict(side: Json, rehearsal: bool, *, is_ours: bool) -> str:
    if problem := _problem(side):
        return f"FAILED: {problem}"
    if side["skipped"]:
        return f"not run: {side['skipped']}"
    if rehearsal:
        return "ran"
    if is_ours and side["lag"] is not None:
        return f"lag {'met' if side['lag'] < MOST_LAG else 'MISSED'}"
    if "ratio" not in side or not side["target"]:
        return ""
    return "met" if side["ratio"] >= side["target"][0] else "MISSED"
