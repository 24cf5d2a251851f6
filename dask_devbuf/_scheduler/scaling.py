"""Tells an autoscaler how many Pods are needed. The dashboard's port would expose far more."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from distributed import Scheduler, SchedulerPlugin
from distributed.comm.addressing import parse_host_port
from tornado import web

from dask_devbuf._scheduler.demand import Group, pods_needed

#: The chart sets this, on the scheduler, to the host and port to listen at.
ADDRESS = "DEVBUF_SCALING_ADDRESS"
#: Each group has an autoscaler of its own, so a count is cached for this long and serves them all.
FRESH_SECONDS = 1.0


class Scaling(SchedulerPlugin):
    """``GET /pods?groups=JSON`` gives ``{"pods": {name: count}}``."""

    name = "devbuf-scaling"

    def __init__(self, scheduler: Scheduler, address: str) -> None:
        self._scheduler = scheduler
        self._groups: list[Group] = []
        self._counted: tuple[float, dict[str, int]] = (0.0, {})
        host, port = parse_host_port(address)
        self._server = web.Application([("/pods", _Pods, {"scaling": self})]).listen(port, host)
        with suppress(ModuleNotFoundError):
            from prometheus_client import REGISTRY

            REGISTRY.register(self)

    async def close(self) -> None:
        self._server.stop()

    def count(self, groups: list[Group]) -> dict[str, int]:
        if groups != self._groups or time.monotonic() - self._counted[0] > FRESH_SECONDS:
            self._counted = time.monotonic(), pods_needed(self._scheduler, groups)
            self._groups = groups
        return self._counted[1]

    def collect(self) -> Iterator[Any]:
        """Give Prometheus the counts for the groups of the latest request."""
        from prometheus_client.core import GaugeMetricFamily

        text = "Pods that a group of workers needs"
        family = GaugeMetricFamily("dask_devbuf_pods_needed", text, labels=["group"])
        for name, pods in self.count(self._groups).items():
            family.add_metric([name], pods)
        yield family


class _Pods(web.RequestHandler):
    def initialize(self, scaling: Scaling) -> None:
        self._scaling = scaling

    def get(self) -> None:
        try:
            groups = [Group(**each) for each in json.loads(self.get_argument("groups"))]
            self.write({"pods": self._scaling.count(groups)})
        except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
            self.set_status(400)
            self.write({"error": f"groups does not describe groups of workers: {error}"})
