"""Proves the direct route between two processes, on the first transfer from one to the other.

UCX uses other means between processes than within one, so the test at start-up is not enough.
The sender reads both ends of the first device frame through the host, and the receiver compares.
"""

from __future__ import annotations

import zlib
from typing import Any, NamedTuple

from distributed.comm import Comm

from dask_devbuf._compat import ucxx
from dask_devbuf._device.device import Device

#: The receiver's answer to an offer, in place of True, and the field that the sender then adds.
PROVE = "devbuf-prove"
SAMPLE_BYTES = 2**16
IPC = "cuda_ipc"


class Sample(NamedTuple):
    checksum: int
    gpu: str | None


def sample(device: Device, frame: Any) -> Sample:
    """Checksum both ends of a device *frame*. This blocks, so keep it off the event loop."""
    array = device.array_behind(frame)
    assert array is not None
    ends = array[:SAMPLE_BYTES], array[-SAMPLE_BYTES:]
    checksum = zlib.crc32(b"".join(device.to_numpy(end).tobytes() for end in ends))
    return Sample(checksum, device.backend.identity())


def note_transports(device: Device, comm: Comm) -> list[str]:
    """Return *comm*'s transports, and note if IPC may let the peer map our whole pool."""
    transports = ucxx.transports_of(comm)
    if IPC in transports:
        device.backend.note_exported()
    return transports


class Proofs:
    """What a worker has learned from the peers that have sent to it."""

    def __init__(self) -> None:
        #: By address, the transports that may have carried the peer's device memory.
        self.transports: dict[str, list[str]] = {}
        #: By address, why the peer's data is staged from now on.
        self.refuted: dict[str, str] = {}

    def judge(
        self, device: Device, peer: str, frame: Any, sent: Sample, transports: list[str]
    ) -> None:
        """Raise OSError if *frame* is not what was *sent*. Keep this off the event loop."""
        if sample(device, frame).checksum != sent.checksum:
            self.refuted[peer] = f"device memory from {peer} arrived changed, so its data is staged"
            raise OSError(self.refuted[peer])
        # UCX lists IPC for any peer on this machine, and goes through the host if it cannot map it.
        can_map = IPC in transports and device.backend.can_map(sent.gpu)
        self.transports[peer] = [name for name in transports if name != IPC or can_map]

    @property
    def ipc(self) -> bool | None:
        """Whether any peer sends by CUDA IPC; None until one has sent."""
        found = list(self.transports.values())
        return any(IPC in transports for transports in found) if found else None

    def describe(self) -> str:
        found = list(self.transports.values())
        others = [transports for transports in found if IPC not in transports]
        parts = list(self.refuted.values())[:1]
        if by_ipc := len(found) - len(others):
            parts.append(f"proved with {_peers(by_ipc)} by CUDA IPC")
        if others:
            names = ", ".join(sorted({name for transports in others for name in transports}))
            parts.append(f"proved with {_peers(len(others))} without CUDA IPC, over {names}")
        return "; ".join(parts) or "no other worker has sent to this one yet, so IPC is untried"


def _peers(count: int) -> str:
    return f"{count} other worker{'s' * (count != 1)}"
