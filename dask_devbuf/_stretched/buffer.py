"""The client's handle on a vector that is replicated over a cluster's workers.

>>> with StretchedBuffer(1000, "f8") as vector:  # doctest: +SKIP
...     vector.run(lambda array, start, stop: array[start:stop].fill(1))  # Each fills its range.
...     vector.allgather()  # Now every worker's device copy is all ones.
"""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self

import cloudpickle
import numpy as np
from distributed import Client, get_client, get_worker
from distributed.comm import CommClosedError
from numpy.typing import ArrayLike, DTypeLike, NDArray

from dask_devbuf._backends.protocol import Array
from dask_devbuf._compat.workers import list_workers
from dask_devbuf._device.layout import device_dtype
from dask_devbuf._device.plain import plain
from dask_devbuf._device.storage import check_count
from dask_devbuf._stretched import replica
from dask_devbuf._stretched.ranges import Ranges, find_worker, make_ranges

#: How often a call that is under way checks that its workers are still there.
WATCH_SECONDS = 0.25


class StretchedBuffer:
    """A vector of which every worker holds a device copy and a host mirror, and owns a range.

    It starts as zeros, on the workers that the cluster has now. *ranges* maps workers, by
    address or name, to ``(start, stop)``. Each call returns when every worker has finished;
    make one at a time. Once a worker is lost, every call raises.
    """

    def __init__(
        self,
        size: int,
        dtype: DTypeLike,
        *,
        client: Client | None = None,
        ranges: Mapping[Any, Any] | Sequence[Any] | None = None,
    ) -> None:
        self._size = check_count("size", size)
        self._dtype = device_dtype(dtype)
        self._client: Client | None = client or get_client()
        if self._client.asynchronous:
            raise ValueError("a StretchedBuffer needs a synchronous client")
        workers = list_workers(self._client)
        if not workers:
            raise ValueError("a StretchedBuffer needs at least one worker")
        self._names = {address: info["name"] for address, info in workers.items()}
        self._ranges = make_ranges(self._size, self._names, ranges)
        self._name = f"stretched-{uuid.uuid4().hex}"
        # The replicas free themselves when this key goes, with the client or with this object.
        self._token = self._client.scatter({self._name: 0}, workers=list(workers))[self._name]
        try:
            self._run(replica.create, self._size, self._dtype, self._ranges)
        except BaseException:
            self.close()
            raise

    @property
    def size(self) -> int:
        return self._size

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def ranges(self) -> Ranges:
        """The half-open range of elements that each worker owns, by address."""
        return dict(self._ranges)

    @property
    def is_initialized(self) -> bool:
        """Whether the copies exist: from construction until `close`."""
        return self._token is not None

    def set(self, values: ArrayLike) -> None:
        """Write *values*, a vector of this size or one number, to every copy and mirror."""
        given = np.asarray(plain(values, "the vector"))
        if given.shape not in ((), (self._size,)):
            raise ValueError(f"expected {self._size} values, got an array of shape {given.shape}")
        vector = np.empty(self._size, self._dtype)
        with np.errstate(over="ignore"):
            np.copyto(vector, values if np.isscalar(values) else given, casting="same_kind")
        kind = vector.dtype.kind
        has_wrapped = kind in "iu" and (vector != given).any()
        if has_wrapped or (kind in "fc" and (np.isinf(vector) & (abs(given) != np.inf)).any()):
            raise OverflowError(f"the values do not fit {vector.dtype}: use a wider dtype")
        self._run(replica.call, "set", vector)

    def get(self) -> NDArray[Any]:
        """Return the vector, taking each range from its owner's device copy."""
        parts = self._run(replica.call, "get", next(iter(self._ranges)))
        vector: NDArray[Any] = np.array(parts.pop(next(iter(self._ranges))))
        for worker, part in parts.items():
            vector[slice(*self._ranges[worker])] = part
        return vector

    def run(self, func: Callable[..., Any], *args: Any) -> dict[str, Any]:
        """Call ``func(array, start, stop, *args)`` on every worker; return results by worker."""
        return self._run(replica.call, "run", cloudpickle.dumps((func, args)))

    def allgather(self) -> None:
        """Send each worker's range to every other worker's device copy."""
        self._run(replica.allgather)

    def write_to_device(self) -> None:
        """On every worker, copy the whole mirror to the device."""
        self._run(replica.call, "write_to_device")

    def read_from_device(self) -> None:
        """On every worker, copy its own range from the device to the mirror."""
        self._run(replica.call, "read_from_device")

    def combine(self, worker: object) -> None:
        """Copy the other workers' ranges from their mirrors into the mirror of *worker*."""
        target = find_worker(worker, self._names)
        self._run(replica.combine, workers=[target])

    def copy_to_other_hosts(self, worker: object) -> None:
        """Copy the whole mirror of *worker* into every other worker's mirror."""
        self._run(replica.copy_mirror, find_worker(worker, self._names))

    def device_array(self) -> Array:
        """Return this worker's device copy. Call it in a task."""
        return self._local_replica().device_array()

    def host_array(self) -> NDArray[Any]:
        """Return this worker's host mirror. Call it in a task."""
        return self._local_replica().host_array()

    def close(self) -> None:
        """Free every copy. Closing twice is harmless."""
        client, token, self._token = self._client, self._token, None
        if client is not None and token is not None and client.status == "running":
            token.release()
            alive = list(self._ranges.keys() & client.nthreads().keys())
            client.run(replica.close, self._name, workers=alive, on_error="ignore")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A pickled handle can reach its worker's arrays, but does not keep the buffer alive."""
        return {**vars(self), "_client": None, "_token": self._token and True}

    def __dask_tokenize__(self) -> str:
        """Return a new token each time: the contents change, so Dask must not reuse a result."""
        return uuid.uuid4().hex

    def __repr__(self) -> str:
        state = f"on {len(self._ranges)} workers" if self.is_initialized else "closed"
        return f"<StretchedBuffer of {self._size} {self._dtype}, {state}>"

    def _local_replica(self) -> replica.Replica:
        try:
            worker = get_worker()
        except ValueError:
            raise RuntimeError("the arrays are on the workers: use this in a task") from None
        return replica.find_replica(worker, self._name)

    def _run(
        self, func: Callable[..., Any], *args: Any, workers: Collection[str] | None = None
    ) -> dict[str, Any]:
        if self._token is None:
            raise ValueError("this StretchedBuffer is closed")
        if self._client is None:
            raise RuntimeError("a task can call only device_array() and host_array()")
        results: dict[str, Any] = self._client.sync(
            self._broadcast, self._client, func, args, list(workers or self._ranges)
        )
        return results

    async def _broadcast(
        self, client: Client, func: Callable[..., Any], args: tuple[Any, ...], workers: list[str]
    ) -> dict[str, Any]:
        # Dask tries a dead address for half a minute, so watch the list of workers too.
        await self._check_workers(client)
        call = asyncio.ensure_future(
            client.run(func, self._name, *args, workers=workers, on_error="return")
        )
        try:
            while not (await asyncio.wait([call], timeout=WATCH_SECONDS))[0]:
                await self._check_workers(client)
        finally:
            call.cancel()
        results: dict[str, Any] = call.result()
        errors = {who: error for who, error in results.items() if isinstance(error, Exception)}
        if errors:
            await self._check_workers(client)
        for worker, error in errors.items():
            if isinstance(error, CommClosedError):
                raise RuntimeError(f"worker {worker} cannot be reached: {error}") from error
        for error in errors.values():
            raise error
        return results

    async def _check_workers(self, client: Client) -> None:
        if lost := sorted(self._ranges.keys() - (await client.nthreads()).keys()):
            raise RuntimeError(f"this StretchedBuffer has lost worker {', '.join(lost)}")
