"""Recognises a worker that has just joined. tests/monitor/test_starting.py pins this."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def is_from_joining(metrics: Mapping[str, Any]) -> bool:
    """Whether a worker sent these *metrics* as it joined, and not in a heartbeat.

    Dask calls a worker running before it sets up the registered plugins, and starts its heartbeats
    afterwards. Each heartbeat has the latency of the exchange before it.
    """
    digests = metrics.get("digests_total_since_heartbeat")
    return digests is not None and "latency" not in digests
