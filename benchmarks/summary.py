"""From measurements to medians, ratios and geometric means."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from benchmarks.harness import Case, Measurement


def summarise(case: Case, found: Mapping[tuple[str, str], Measurement]) -> dict[str, Any]:
    """The sides of *case* that are in *found*. Ours comes first, even if it is not there yet."""
    ours = found.get((case.name, case.ours.label), Measurement(skipped="not measured"))
    sides = []
    for side in case.sides:
        measured = ours if side is case.ours else found.get((case.name, side.label))
        if measured is None:
            continue
        entry = {"label": side.label, "target": side.target, **vars(measured)}
        if measured.seconds:
            entry["median"] = statistics.median(measured.seconds)
        if measured.seconds and ours.seconds:
            entry["ratio"] = entry["median"] / statistics.median(ours.seconds)
            entry["agrees"] = all(
                _agree(check, ours.checks[0], case.tolerance) for check in measured.checks
            )
        sides.append(entry)
    return {"name": case.name, "group": case.group, "title": case.title, "sides": sides}


def _agree(these: list[float], those: list[float], tolerance: float) -> bool:
    if len(these) != len(those):
        return False
    return bool(np.allclose(these, those, rtol=tolerance, equal_nan=True))


def geometric_means(results: list[dict[str, Any]], cases: Sequence[Case]) -> list[dict[str, Any]]:
    """The mean of each group beside each side. Only that of a whole group has its target."""
    ratios = {
        (case["name"], side["label"]): side["ratio"]
        for case in results
        for side in case["sides"]
        if side.get("agrees")
    }
    members = defaultdict(list)
    for case in cases:
        for side in case.others:
            if side.mean_target is not None:
                members[case.group, side.label, side.mean_target].append(case.name)
    means = []
    for (group, label, target), names in members.items():
        if found := [ratios[name, label] for name in names if (name, label) in ratios]:
            means.append(
                {
                    "group": group,
                    "label": label,
                    "ratio": statistics.geometric_mean(found),
                    "measured": len(found),
                    "cases": len(names),
                    "target": target if len(found) == len(names) else (),
                }
            )
    return means


def succeeded(results: list[dict[str, Any]]) -> bool:
    """Whether every side ran and gave the same values. Speed is for the reader to judge."""
    sides = [side for case in results for side in case["sides"] if not side["skipped"]]
    return all(not side["errors"] and side.get("agrees") for side in sides)
