"""Finds handles: objects through which a task could change state that no checksum would show.

A task that can reach a queue, a lock, an open file or the like must not run a second time.
"""

from __future__ import annotations

import io
import sys
import weakref
from collections.abc import Iterator, Mapping
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from dask.task_spec import Task
from dask.typing import Key

from dask_devbuf._closures import Walk, captured, held_by, is_function
from dask_devbuf._compat.wrapping import unpatched
from dask_devbuf._fallback import effects
from dask_devbuf._fallback.authors import is_data
from dask_devbuf._fallback.origins import library_module
from dask_devbuf._steps.calls import flatten
from dask_devbuf._worker.memory import mentions

#: An object of one of these packages is a handle, unless `_REPEATABLE` has its class.
_PACKAGES = """_asyncio _multiprocessing _queue _socket _ssl _thread asyncio concurrent dbm mmap
    distributed multiprocessing queue shelve socket sqlite3 ssl subprocess tempfile threading"""
_HANDLE_PACKAGES = frozenset(_PACKAGES.split())
#: To set an event or read a future again changes nothing. P2P's ids and frames are plain values.
_REPEATABLE = ("Event", "Future", "_local")
_REPEATABLE_MODULES = ("distributed.shuffle", "distributed.protocol")
#: Objects of these packages hold data, logs or settings. Their locks and files are internal.
_SEALED_PACKAGES = frozenset(["dask_devbuf", "logging", "pandas", "xarray"])
#: By package, the names through which code can get a handle for itself. None means any name.
_GATEWAYS = {
    "distributed": """Client Lock MultiLock Queue Semaphore Variable default_client get_client
        worker_client""",
    "posix": "ftruncate link mkdir popen remove rename system unlink",
    "shutil": "move rmtree",
    **dict.fromkeys(("_socket", "_sqlite3", "dbm", "shelve", "socket", "sqlite3", "subprocess")),
}
#: A file that is opened in one of these modes keeps what a first run has written.
_KEEPING_MODES = frozenset(["a", "a+", "a+b", "ab", "ab+", "at", "r+", "r+b", "rb+"])
_OPENING = effects.SAVING_NAMES | {"open"}
#: The arrays of these packages can grow, by these methods.
_GROWING_PACKAGES = ("h5netcdf", "h5py", "netCDF4", "zarr")
_GROWING = frozenset({"append", "resize"})


def find_handle(spec: Any, data: Mapping[Key, Any]) -> str | None:
    """Describe a handle in the task's arguments, inputs or code, if there is one. This is slow."""
    return _Search(_exposed(spec, data)).run()


def _exposed(spec: Any, data: Mapping[Key, Any]) -> list[Any]:
    """The task's functions and arguments, except those of steps that may reuse their handles."""
    if not isinstance(spec, Task):
        return [spec, *data.values()]
    found = []
    for call in flatten(spec, data, on_host=False)[0]:
        if not call.record.may_reuse_handles:
            found += [call.func, *(slot.value for slot in call.operands)]
    return found


class _Search:
    def __init__(self, parts: list[Any]) -> None:
        self._walk = Walk(parts)
        #: The names and strings in the code that has been found.
        self._words: set[object] = set()
        #: The words that would mean that the task appends to a file.
        self._harmful_words: set[str] = {"append_dim"}

    def run(self) -> str | None:
        for part in map(unpatched, self._walk):
            if type(part) in weakref.ProxyTypes:
                return "a weak proxy"
            if type(part) is str and part in _KEEPING_MODES:
                self._words.add(part)
            if not is_data(part) and (found := self._visit(part)):
                return found
        if self._words & _OPENING:
            self._harmful_words |= _KEEPING_MODES
        return "a file that it adds to" if self._words & self._harmful_words else None

    def _visit(self, part: Any) -> str | None:
        module = library_module(part)
        if isinstance(part, ModuleType):
            return None
        if isinstance(part, type | BuiltinFunctionType) or is_function(part):
            return self._visit_code(part, module)
        if _is_handle(part, module):
            return f"an object of type {type(part).__name__}"
        if not _is_sealed(part, module):
            self._walk.follow([*held_by(part), *([] if module else [type(part)])])
        return None

    def _visit_code(self, code: Any, module: str | None) -> str | None:
        if module is None and isinstance(code, type):
            self._walk.follow([*code.__bases__, *vars(code).values()])
        elif module is None and type(code) is FunctionType:
            return self._visit_function(code)
        elif module is not None:
            names = _GATEWAYS.get(module.partition(".")[0], "")
            if (names is None or code.__name__ in names.split()) and not _is_error(code):
                return f"{module.partition('.')[0]}.{code.__name__}"
            if module.startswith(_GROWING_PACKAGES):
                self._harmful_words |= _KEEPING_MODES | _GROWING
        self._walk.follow(held_by(code))
        return None

    def _visit_function(self, func: FunctionType) -> str | None:
        if name := mentions.changed_global(func):
            return f"the global {name}, which it changes"
        self._words |= mentions.words_in(func)
        held = captured(func)
        named = mentions.values_named_by(func, held)
        self._walk.follow(
            [*held, *(each for each in named if not _is_in_another_package(each, func))]
        )
        return None


def _is_error(code: Any) -> bool:
    return isinstance(code, type) and issubclass(code, BaseException)


def _package_of(part: Any) -> str:
    owner = part if isinstance(part, type | FunctionType) else type(part)
    return str(owner.__module__).partition(".")[0]


def _is_in_another_package(part: Any, caller: FunctionType) -> bool:
    """Whether *part* is code of another installed package, whose locks and caches are internal."""
    package = _package_of(part)
    if not isinstance(part, type | FunctionType) or package == _package_of(caller):
        return False
    path = str(getattr(sys.modules.get(package), "__file__", ""))
    return ("site-packages" in path or "dist-packages" in path) and library_module(part) is None


def _is_handle(value: Any, module: str | None) -> bool:
    kind = type(value)
    if value is sys.stdout or value is sys.stderr or _is_sealed(value, module):
        return False
    if issubclass(kind, Iterator | io.IOBase):
        return True
    if module is None:
        # Whatever has to be closed stands for something else: a connection, a session, a file.
        return hasattr(kind, "close") or hasattr(kind, "__exit__")
    is_listed = module.partition(".")[0] in _HANDLE_PACKAGES or effects.is_store_module(module)
    return is_listed or kind.__name__ == "SerializableLock"


def _is_sealed(value: Any, module: str | None) -> bool:
    """Whether *value* is known to be safe to use twice, whatever it holds."""
    kind = type(value)
    if module is None:
        is_file_system = any(base.__name__ == "AbstractFileSystem" for base in kind.__mro__)
        return is_file_system or _package_of(value) in ("cudf", "pyarrow")
    package = module.partition(".")[0]
    if package in _HANDLE_PACKAGES:
        return kind.__name__ in _REPEATABLE or module.startswith(_REPEATABLE_MODULES)
    if package == "zarr":
        return getattr(value, "read_only", False) is True
    if package == "h5py":
        return bool(value) and getattr(getattr(value, "file", None), "mode", None) == "r"
    is_stream = issubclass(kind, Iterator) or effects.is_store_module(module)
    return package in _SEALED_PACKAGES and not is_stream
