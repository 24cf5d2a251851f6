"""Keeps the workers in a Pod of the Helm chart running until the Pod is told to stop."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from distributed import Nanny

from dask_devbuf._compat.patches import Feature, Patch

#: The chart sets this to a folder that all the processes of a worker Pod share.
FOLDER = "DEVBUF_POD_FOLDER"

_nannies: list[Nanny] = []


def is_a_pod() -> bool:
    return FOLDER in os.environ


def _sign_of_stopping() -> Path:
    return Path(os.environ[FOLDER], "devbuf-stopping")


def note_stopping() -> None:
    """From now on, a worker that closes is not replaced."""
    if is_a_pod():
        _sign_of_stopping().touch()


def keep_worker(nanny: Nanny) -> None:
    """Have this nanny's worker replaced, whatever makes it end.

    Kubernetes restarts a container once all its nannies have ended. Until then, a GPU whose nanny
    has ended would stand idle.
    """
    # The folder outlives a restart of the container.
    _sign_of_stopping().unlink(missing_ok=True)
    _nannies.append(nanny)
    if Feature.POD_RESTARTS.is_on(nanny):
        Patch.NANNY_FAREWELL.wrap(ExitStack(), _end_only_if_stopping, nanny)
    nanny.loop.add_callback(_close_other_nannies, nanny)


def _end_only_if_stopping(end: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Drop a closing worker's request that its nanny end too, so the nanny starts another."""
    if _sign_of_stopping().exists():
        end(*args, **kwargs)


async def _close_other_nannies(nanny: Nanny) -> None:
    """If *nanny* ends anyway, as when its worker cannot start, make the container restart."""
    await nanny.finished()
    if not _sign_of_stopping().exists():
        for other in _nannies:
            await other.close(reason="another-nanny-of-the-pod-has-ended")
