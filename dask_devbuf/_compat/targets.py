"""Finds what a patch replaces, and checks that the installed library still has it."""

from __future__ import annotations

import functools
import importlib.metadata
import inspect
import pkgutil
import sys
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any


def read(owner: Any, name: str) -> Any:
    return owner[name] if isinstance(owner, dict) else getattr(owner, name)


def resolve(path: str, root: Any) -> Any:
    if path[0].isupper():
        return functools.reduce(read, path.split(".")[1:], root)
    return pkgutil.resolve_name(path if ":" in path else f"{path}:")


def is_installed(library: str) -> bool:
    """A user's own module that has taken the name does not count, since it is no package."""
    try:
        return hasattr(importlib.import_module(library), "__path__")
    except (ImportError, AttributeError):
        return False


def with_version(library: str) -> str:
    version = getattr(sys.modules[library], "__version__", "(version unknown)")
    with suppress(ImportError):
        version = importlib.metadata.version(library)
    return f"{library} {version}"


def is_override(func: Any, library: str) -> bool:
    """Whether *func* is a subclass's override or another tool's wrapper, and not *library*'s."""
    module = getattr(func, "__globals__", {}).get("__name__", library)
    return bool(module.partition(".")[0] != library)


def takes(func: Any, pattern: str, library: str) -> bool:
    """Whether *func* has the parameters in *pattern*, or is an override that passes them on."""
    if not pattern:
        return True
    try:
        signature = inspect.signature(func)
    except (TypeError, ValueError):
        return False
    kinds = {each.kind.name for each in signature.parameters.values()}
    passes_on = "VAR_KEYWORD" in kinds and is_override(func, library)
    return passes_on or fnmatchcase(", ".join(signature.parameters), pattern)
