"""Byte counts by kind of memory."""

from __future__ import annotations

import operator
from dataclasses import astuple, dataclass, fields
from typing import Literal

MIB = 2**20


@dataclass(frozen=True, slots=True)
class MemAlloc:
    """Immutable counts of pageable host, device and pinned (zero-copy) bytes."""

    host_bytes: int = 0
    device_bytes: int = 0
    zero_copy_bytes: int = 0

    def __post_init__(self) -> None:
        for field in fields(self):
            count = operator.index(getattr(self, field.name))
            if count < 0:
                raise ValueError(f"{field.name} must not be negative, got {count}")
            object.__setattr__(self, field.name, count)

    @classmethod
    def zero(cls) -> MemAlloc:
        """No memory of any kind."""
        return cls()

    @classmethod
    def host(cls, n: int) -> MemAlloc:
        """*n* bytes of pageable host memory."""
        return cls(host_bytes=n)

    @classmethod
    def device(cls, n: int) -> MemAlloc:
        """*n* bytes of device memory."""
        return cls(device_bytes=n)

    @classmethod
    def host_device(cls, n: int) -> MemAlloc:
        """*n* bytes on the host and *n* more on the device."""
        return cls(host_bytes=n, device_bytes=n)

    @classmethod
    def zero_copy(cls, n: int) -> MemAlloc:
        """*n* bytes of pinned host memory."""
        return cls(zero_copy_bytes=n)

    @classmethod
    def parse(cls, text: str) -> MemAlloc:
        """Read back what ``str()`` wrote."""
        try:
            host, device, zero_copy = map(int, text.split())
        except ValueError:
            raise ValueError(
                f"expected three byte counts (host, device, zero-copy), got {text!r}"
            ) from None
        return cls(host, device, zero_copy)

    @property
    def host_mbytes(self) -> int:
        return self.host_bytes // MIB

    @property
    def device_mbytes(self) -> int:
        return self.device_bytes // MIB

    @property
    def zero_copy_mbytes(self) -> int:
        return self.zero_copy_bytes // MIB

    def __add__(self, other: MemAlloc) -> MemAlloc:
        if not isinstance(other, MemAlloc):
            return NotImplemented
        return MemAlloc(*map(operator.add, astuple(self), astuple(other)))

    def __radd__(self, other: Literal[0]) -> MemAlloc:
        # sum() starts from the integer zero.
        return self if other == 0 else NotImplemented

    def __str__(self) -> str:
        return f"{self.host_bytes} {self.device_bytes} {self.zero_copy_bytes}"
