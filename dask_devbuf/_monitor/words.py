"""How names, counts and sizes are written for people."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from dask.utils import format_bytes

Number = TypeVar("Number", int, float)

LONGEST_NAME = 48
MOST_LISTED = 5


def printable(text: str) -> str:
    """Escape the control characters in *text*, so that a name cannot send a terminal commands."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def shortened(name: str, longest: int = LONGEST_NAME) -> str:
    """Cut the middle out of a long *name*. More of its end is kept, where names mostly differ."""
    if len(name) <= longest:
        return name
    start = longest // 3
    return f"{name[:start]}…{name[start + 1 - longest :]}"


def short_names(names: Iterable[str], longest: int = LONGEST_NAME) -> dict[str, str]:
    """Map each name to a distinct short form. Similar names keep the part in which they differ."""
    alike = defaultdict(list)
    for name in set(names):
        alike[shortened(name, longest)].append(name)
    found, third = {}, longest // 3 - 1
    for short, group in alike.items():
        if len(group) == 1:
            found[group[0]] = short
            continue
        differs = (i for i, chars in enumerate(zip(*group, strict=False)) if len(set(chars)) > 1)
        start = max(third, next(differs, 0) - third // 2)
        for name in group:
            found[name] = f"{name[:third]}…{name[start : start + third]}…{name[-third:]}"
    uses = Counter(found.values())
    return {name: short if uses[short] == 1 else name for name, short in found.items()}


def name_order(name: str) -> str:
    """Return a sort key that puts worker-2 before worker-10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def per_second(nbytes: int) -> str:
    return f"{format_bytes(nbytes)}/s"


def by_route(sent: Mapping[str, int]) -> str:
    return ", ".join(f"{format_bytes(sent[r])} {r}" for r in ("direct", "staged"))


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def first_few(items: Sequence[str]) -> str:
    """List the first few of *items*, and count the rest."""
    rest = len(items) - MOST_LISTED
    return ", ".join(items[:MOST_LISTED]) + (f", and {rest:,} more" if rest > 0 else "")


def ranked(amounts: Mapping[str, Number]) -> list[tuple[str, Number]]:
    """Sort by falling amount and then by name, so that the workers' order does not matter."""
    return sorted(amounts.items(), key=lambda item: (-item[1], item[0]))


def ranking(amounts: Mapping[str, float], write: Callable[..., str] = "{:,}".format) -> str:
    short = short_names(amounts)
    return first_few([f"{short[name]} ({write(amount)})" for name, amount in ranked(amounts)])
