"""Replaces attributes and wraps functions until an `ExitStack` closes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType
from typing import Any

_ABSENT = object()


def forwarder(
    undo: ExitStack, original: Any, wrapper: Callable[..., Any], defer: Callable[..., object]
) -> Callable[..., Any]:
    """A function that looks like *original*, and calls ``wrapper(original, ...)``.

    Another plugin may wrap it in turn, so it can outlive *undo*. It then calls *original* alone,
    from the moment when *defer* runs the callback that it is given.
    """
    target = functools.partial(wrapper, original)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    def bypass() -> None:
        nonlocal target
        target = original

    undo.callback(defer, bypass)
    return call


def exchange_code(undo: ExitStack, func: FunctionType, wrapper: Callable[..., Any]) -> None:
    """Have *func* itself, which has no closure, call ``wrapper(original, ...)``."""
    code, keywords = func.__code__, func.__kwdefaults__
    original = FunctionType(code, func.__globals__, None, func.__defaults__)
    functools.update_wrapper(original, func)
    original.__dict__, original.__kwdefaults__ = dict(vars(func)), keywords
    put(undo, vars(func), "__wrapped__", original)
    # In this order, a call on another thread always finds the defaults that its code needs.
    undo.callback(setattr, func, "__kwdefaults__", keywords)
    func.__kwdefaults__ = dict(keywords or {}, _devbuf_target=functools.partial(wrapper, original))
    undo.callback(setattr, func, "__code__", code)
    func.__code__ = (_awaited if inspect.iscoroutinefunction(func) else _redirected).__code__


def _redirected(*args: Any, _devbuf_target: Any, **kwargs: Any) -> Any:
    return _devbuf_target(*args, **kwargs)


async def _awaited(*args: Any, _devbuf_target: Any, **kwargs: Any) -> Any:
    return await _devbuf_target(*args, **kwargs)


_THIS_FILE = _redirected.__code__.co_filename


def unpatched(part: Any) -> Any:
    """The library's own function, if *part* is one that has been wrapped here."""
    while type(part) is FunctionType and part.__code__.co_filename == _THIS_FILE:
        if "__wrapped__" not in vars(part):
            break
        part = vars(part)["__wrapped__"]
    return part


def put(undo: ExitStack, mapping: dict[Any, Any], key: object, value: object) -> None:
    """Set an entry until *undo* closes. If someone else has replaced it by then, theirs stays."""
    before = mapping.get(key, _ABSENT)

    def restore() -> None:
        if mapping.get(key, _ABSENT) is not value:
            return
        if before is _ABSENT:
            del mapping[key]
        else:
            mapping[key] = before

    mapping[key] = value
    undo.callback(restore)


class _ClassEntries:
    """The attributes of a class as a mapping, since the class's ``__dict__`` is read-only."""

    def __init__(self, owner: type) -> None:
        self.get = vars(owner).get
        self._owner = owner

    def __setitem__(self, name: str, value: object) -> None:
        setattr(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self._owner, name)


def entries_of(owner: Any) -> Any:
    if isinstance(owner, type):
        return _ClassEntries(owner)
    return owner if isinstance(owner, dict) else vars(owner)
