"""One line of the doctor's verdict."""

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
    #: What *detail* says, for programs.
    data: Mapping[str, Any] = field(default_factory=dict)


def ok(check: str, detail: str, **data: Any) -> Finding:
    return Finding(check, "ok", detail, None, data)


def warning(check: str, detail: str, fix: str, **data: Any) -> Finding:
    return Finding(check, "warning", detail, fix, data)


def error(check: str, detail: str, fix: str, **data: Any) -> Finding:
    return Finding(check, "error", detail, fix, data)
