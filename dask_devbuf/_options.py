"""The plugin's options: their spellings, their config keys and their checks."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from numbers import Real
from typing import Any, Literal

import dask.config
from dask.utils import format_bytes, parse_bytes, parse_timedelta

Size = int | float | str
Fuse = bool | Literal["always"]
Duration = float | str | timedelta | Literal[False]

BACKENDS = ("auto", "cuda", "host", "simulated")
ROUTES = ("auto", "direct", "staged")
DEFAULTS = {
    "backend": "auto",
    "pool-limit": "auto",
    "staging-limit": "auto",
    "route": "auto",
    "spill": True,
    "fuse": True,
    "host-fallback": True,
    "rerun": True,
    "wait-limit": "10 minutes",
}
NAMES = tuple(key.replace("-", "_") for key in DEFAULTS)

#: A smaller pool is almost surely a percentage or a size that lacks its unit.
SMALLEST_POOL = 1024

_SWITCH = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}
_FUSE: dict[str, Fuse] = {**_SWITCH, "always": "always"}
_FOR_EVER = ("false", "no", "off")
_DURATION = re.compile(r"([0-9.]+(?:e[-+]?[0-9]+)?) *([a-z]*)")
#: Common abbreviations of time units that Dask does not know.
_UNITS = {"sec": "s", "secs": "s", "min": "m", "mins": "m", "hr": "h", "hrs": "h"}

dask.config.update_defaults({"devbuf": DEFAULTS})


@dataclass(frozen=True)
class Options:
    """Checked options. A limit is bytes (int), a share (float) or ``None`` for auto."""

    backend: str
    pool_limit: int | float | None
    staging_limit: int | float | None
    route: str
    spill: bool
    fuse: Fuse
    host_fallback: bool
    rerun: bool
    #: Seconds, or ``None`` to wait for ever.
    wait_limit: float | None

    @classmethod
    def load(cls, given: Mapping[str, Any] | None = None) -> Options:
        """Check the *given* options, taking the others from Dask's config."""
        values = {**configured(), **(given or {})}
        return cls(
            backend=choose("backend", values.get("backend", "auto"), BACKENDS),
            pool_limit=_limit("pool_limit", values.get("pool_limit", "auto"), SMALLEST_POOL),
            staging_limit=_limit("staging_limit", values.get("staging_limit", "auto"), 0),
            route=choose("route", values.get("route", "auto"), ROUTES),
            spill=_switch("spill", values),
            fuse=_FUSE[choose("fuse", values.get("fuse", True), tuple(_FUSE))],
            host_fallback=_switch("host_fallback", values),
            rerun=_switch("rerun", values),
            wait_limit=_seconds("wait_limit", values.get("wait_limit", DEFAULTS["wait-limit"])),
        )


def configured() -> dict[str, Any]:
    """The options that this process's Dask config sets to other than their defaults."""
    section = dask.config.get("devbuf", {}) or {}
    if not isinstance(section, Mapping):
        raise ValueError(f"the config key devbuf must hold a mapping, got {section!r}")
    found = {}
    for key, value in section.items():
        name = key.replace("-", "_")
        if name not in NAMES:
            raise ValueError(f"unknown config key devbuf.{key}; the keys are {', '.join(DEFAULTS)}")
        if value not in (None, "", DEFAULTS[name.replace("_", "-")]):
            found[name] = value
    return found


def choose(option: str, value: object, choices: tuple[str, ...]) -> str:
    """The one of *choices* that *value* spells, whatever its case."""
    word = str(value).strip().lower()
    if word not in choices:
        raise ValueError(f"{option}={value!r} is not one of {', '.join(choices)}")
    return word


def _switch(option: str, values: Mapping[str, Any]) -> bool:
    return _SWITCH[choose(option, values.get(option, True), tuple(_SWITCH))]


def _limit(option: str, value: object, least: int) -> int | float | None:
    text = str(value).strip().lower()
    if text == "auto":
        return None
    problem = ValueError(
        f"{option}={value!r} is not a size: give bytes, a size such as '8 GiB', "
        "a share of at most '100%', a fraction such as 0.8, or 'auto'"
    )
    if isinstance(value, bool) or not isinstance(value, str | Real) or not text:
        raise problem
    try:
        if text.endswith("%"):
            number, share = float(text[:-1]) / 100, True
        elif text[-1].isalpha() and any(map(str.isdigit, text)):
            number, share = parse_bytes(text), False
        else:
            number = float(text)
            share = number <= 1
    except (ValueError, OverflowError):
        raise problem from None
    if not math.isfinite(number) or number < 0 or (share and number > 1):
        raise problem
    if share and number > 0:
        return number
    if number < least or 0 < number <= 100:
        raise ValueError(f"{option}={value!r} is only {number:g} bytes: add a unit or a '%'")
    return int(number)


def _seconds(option: str, value: object) -> float | None:
    text = str(value.total_seconds() if isinstance(value, timedelta) else value).strip().lower()
    if text in _FOR_EVER:
        return None
    # Dask's parser reads only the unit here, since it takes ".5s" for 1.5 seconds.
    if found := _DURATION.fullmatch(text):
        number, unit = found.groups()
        with suppress(ValueError, KeyError):
            seconds = float(number) * parse_timedelta(f"1{_UNITS.get(unit, unit)}")
            if 0 < seconds < math.inf:
                return seconds
    raise ValueError(
        f"{option}={value!r} is not a positive duration: give seconds, a duration such as "
        "'90s' or '10 minutes', or False to wait for ever"
    )


def to_bytes(option: str, limit: int | float, total: int, whole: str) -> int:
    """*limit*, a share of *total* or a size, in bytes. An error refers to *total* as *whole*."""
    if isinstance(limit, float):
        return int(limit * total)
    if limit > total:
        raise ValueError(
            f"{option} is {format_bytes(limit)}, above {whole} of {format_bytes(total)}"
        )
    return limit
