"""What two workers with the plugin say to each other in a transfer.

The receiver names the route that it can take. Before it sends, the sender offers the
sizes of its frames, so that the receiver can set memory aside for them. An offer of
device frames needs an answer: with no room for them, the receiver asks for them staged.
The first time, it also asks for a `proof`.
"""

from __future__ import annotations

from collections.abc import Sequence

from dask_devbuf._backends.hostmem import host_owner
from dask_devbuf._comm.parcel import Parcel
from dask_devbuf._device.block import block_of

HOST_FAMILIES = ("dask", "pickle", "error")
#: A request ends its list of serializers with one of these. A worker without the plugin
#: never gets that far down the list.
DIRECT, STAGED = "devbuf-direct", "devbuf-staged"
#: The entry before that one is this prefix and the name of the receiver's backend.
BACKEND = "devbuf-backend-"
#: Smaller host frames are not worth a block from a pool.
LANDING_FROM = 2**16

#: What a frame holds: device data as it is or staged, or the host part of a value.
DEVICE, PINNED, PLAIN = "device", "pinned", "plain"
#: Each frame's size and kind.
Offer = Sequence[tuple[int, str]]


def offer_of(parcel: Parcel, direct: bool) -> Offer:
    staged = (not direct or isinstance(frame, memoryview) for frame in parcel.frames)
    return [
        *((f.nbytes, PINNED if s else DEVICE) for f, s in zip(parcel.frames, staged, strict=True)),
        *((e.nbytes, PINNED if _is_staged_buffer(e) else PLAIN) for e in parcel.extras),
    ]


def is_mostly_staged(offer: Offer) -> bool:
    staged = sum(nbytes for nbytes, kind in offer if kind == PINNED)
    return 2 * staged > sum(nbytes for nbytes, _ in offer)


def _is_staged_buffer(extra: memoryview) -> bool:
    return block_of(host_owner(extra)) is not None


class Traffic:
    """One worker's counters."""

    def __init__(self) -> None:
        #: Bytes, and seconds, by route.
        self.sent = {"direct": 0, "staged": 0}
        self.seconds = {"direct": 0.0, "staged": 0.0}
        #: Fetches that were meant to be direct and were staged, or that failed.
        self.fallbacks = 0

    def count(self, moved: dict[str, int], seconds: float) -> None:
        """Record a transfer of so many bytes by each route."""
        for route, nbytes in moved.items():
            if nbytes:
                self.sent[route] += nbytes
                self.seconds[route] += seconds * nbytes / sum(moved.values())
