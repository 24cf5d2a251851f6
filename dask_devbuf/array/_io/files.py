"""Tells whether a path still leads to the file that was opened."""

from __future__ import annotations

import os
import socket
from dataclasses import dataclass


@dataclass(frozen=True)
class File:
    """Identifies a file as it was when the client opened it."""

    path: str
    size: int
    modified: int
    inode: int
    machine: str
    #: Whether the file may still be written to. Readers then accept later writes.
    is_live: bool

    @classmethod
    def at(cls, path: str | os.PathLike[str], *, is_live: bool = False) -> File | None:
        try:
            status = os.stat(path)
        except OSError:
            return None
        identity = status.st_size, status.st_mtime_ns, status.st_ino, socket.gethostname()
        return cls(os.path.abspath(path), *identity, is_live)

    def is_here(self) -> bool:
        """Whether this machine has the file, unchanged."""
        found = File.at(self.path)
        if found is None or (found.size, found.modified) != (self.size, self.modified):
            return False
        # Some shared file systems give a file another inode on each machine.
        return found.inode == self.inode or found.machine != self.machine

    def check(self) -> None:
        """Raise unless the path still leads to the data that the client's open object reads."""
        if self.is_here():
            return
        if not (self.is_live and os.stat(self.path).st_ino == self.inode):
            raise self.changed()

    def changed(self) -> OSError:
        return OSError(
            f"{self.path} was replaced or changed after asarray was given it: open it and call "
            "asarray again, or persist the array before the file changes"
        )


def path_of_descriptor(descriptor: int) -> str | None:
    """Return the current path of an open file, or None if it has been deleted or replaced."""
    path = os.readlink(f"/proc/self/fd/{descriptor}")
    found = File.at(path)
    return path if found and found.inode == os.fstat(descriptor).st_ino else None


def is_mapped_at(address: int, path: str | os.PathLike[str]) -> bool:
    """Whether the file at *path* is the one that this process has mapped at *address*."""
    with open("/proc/self/maps", "rb") as mappings:
        for line in mappings:
            span, *_, name = line.rstrip(b"\n").split(maxsplit=5)
            start, stop = (int(end, 16) for end in span.split(b"-"))
            if start <= address < stop:
                # The name of a file that has been replaced ends in " (deleted)".
                return os.fsdecode(name) == os.path.realpath(path)
    return False
