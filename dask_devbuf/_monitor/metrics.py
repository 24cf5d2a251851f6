"""The report's figures on each worker's ``/metrics``, where prometheus-client is installed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from dask_devbuf._monitor.figures import FIGURES
from dask_devbuf._worker.agent import Agent, agents
from dask_devbuf._worker.process import RefCounted

if TYPE_CHECKING:
    from prometheus_client import Metric

PREFIX = "dask_devbuf_"
INFO = ("name", "backend", "device", "route")


class Collector:
    """Collects the figures of all the workers in a process, which has only one registry."""

    def describe(self) -> Iterator[Metric]:
        return _families({})

    def collect(self) -> Iterator[Metric]:
        return _families({address: agent.status() for address, agent in list(agents.items())})


def _families(workers: dict[str, dict[str, Any]]) -> Iterator[Metric]:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    info = GaugeMetricFamily(
        f"{PREFIX}worker_info", "Always 1; its labels describe the worker", labels=("worker", *INFO)
    )
    for address, status in workers.items():
        info.add_metric([address, *(status[key] for key in INFO)], 1)
    yield info

    for figure in FIGURES:
        if (name := figure.metric) is None:
            continue
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        labels = ["worker", figure.label] if figure.label else ["worker"]
        family = kind(PREFIX + name, figure.help, labels=labels)
        for address, status in workers.items():
            if figure.label:
                for key, value in figure.of(status).items():
                    family.add_metric([address, key], value)
            else:
                family.add_metric([address], figure.of(status))
        yield family


def _register(undo: ExitStack) -> None:
    try:
        from prometheus_client import REGISTRY
    except ModuleNotFoundError:
        return  # Dask's /metrics says what to install.
    collector = Collector()
    REGISTRY.register(collector)
    undo.callback(REGISTRY.unregister, collector)


_registered = RefCounted(_register)


def publish(agent: Agent) -> None:
    """Serve the workers' figures for as long as *agent* runs."""
    _registered.use(agent.undo)
