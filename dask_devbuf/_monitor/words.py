"""How names, counts and sizes are written for people."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from dask.utils import format_bytes

Number = TypeVar("Number", int, float)

LONGEST_NAME = 48
MOST_LISTED = 5


def printable(text: str) -> str:
    """*text* with control characters spelled out, so that a name cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def shortened(name: str, longest: int = LONGEST_NAME) -> str:
    """Workers' names mostly differ at their ends, so more of the end is kept."""
    if len(name) <= longest:
        return name
    start = longest // 3
    return f"{name[:start]}…{name[start + 1 - longest :]}"


def name_order(name: str) -> str:
    """A sort key that puts worker-2 before worker-10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def per_second(nbytes: int) -> str:
    return f"{format_bytes(nbytes)}/s"


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def some(items: Sequence[str]) -> str:
    """The first few of *items*, and a count of the rest."""
    rest = len(items) - MOST_LISTED
    return ", ".join(items[:MOST_LISTED]) + (f", and {rest:,} more" if rest > 0 else "")


def ranked(amounts: Mapping[str, Number]) -> list[tuple[str, Number]]:
    """The largest first, in an order that does not depend on that of the workers."""
    return sorted(amounts.items(), key=lambda item: (-item[1], item[0]))


def ranking(amounts: Mapping[str, float], write: Callable[..., str] = "{:,}".format) -> str:
    return some([f"{shortened(name)} ({write(amount)})" for name, amount in ranked(amounts)])
