"""The outcome of one of the doctor's checks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Finding:
    check: str
    #: A warning costs speed or safety. With an error, the work cannot run.
    level: Literal["ok", "warning", "error"]
    detail: str
    fix: str | None = None
    #: The facts of *detail* in machine-readable form, for ``--json``.
    data: Mapping[str, Any] = field(default_factory=dict)


def ok(check: str, detail: str, **data: Any) -> Finding:
    return Finding(check, "ok", detail, None, data)


def warning(check: str, detail: str, fix: str, **data: Any) -> Finding:
    return Finding(check, "warning", detail, fix, data)


def error(check: str, detail: str, fix: str, **data: Any) -> Finding:
    return Finding(check, "error", detail, fix, data)
