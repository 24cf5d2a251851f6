"""The report's figures on each worker's ``/metrics``, where prometheus-client is installed."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

from dask_devbuf._worker.agent import Agent, agents
from dask_devbuf._worker.process import RefCounted

if TYPE_CHECKING:
    from prometheus_client import Metric

PREFIX = "dask_devbuf_"


class Family(NamedTuple):
    #: A counter's ends in ``_total``.
    name: str
    #: The keys that lead to its figure in the report.
    path: tuple[str, ...]
    #: If that figure is a mapping, the label that takes its keys.
    label: str | None
    help: str


FAMILIES = (
    Family("memory_bytes", ("memory",), "kind", "Memory that the plugin holds"),
    Family("pool_limit_bytes", ("pool", "limit"), None, "The most that the pool may hold"),
    Family("pool_in_use_bytes", ("pool", "in_use"), None, "Pool memory that is in use"),
    Family("pool_cached_bytes", ("pool", "cached"), None, "Pool memory that waits for reuse"),
    Family("pool_peak_bytes", ("pool", "peak"), None, "The pool's highest use so far"),
    Family("pool_requests_total", ("pool", "requests"), None, "Blocks asked of the pool"),
    Family("pool_recycled_total", ("pool", "recycled"), None, "Requests met by a cached block"),
    Family("sent_bytes_total", ("sent",), "route", "Array data that the worker has sent"),
    Family("send_seconds_total", ("send_seconds",), "route", "Time spent in those transfers"),
    Family("spill_bytes_total", ("spill",), "direction", "Results moved out of the pool, and back"),
    Family("fallbacks_total", ("fallbacks",), None, "Direct fetches that were staged instead"),
    Family("host_steps_total", ("host_steps",), "step", "Refused steps that ran on the host"),
    Family("reruns_total", ("reruns",), "prefix", "Tasks run again after a deadlock over memory"),
    Family("kernel_tasks_total", ("kernels", "tasks"), None, "Tasks that ran a compiled kernel"),
    Family("kernels_compiled_total", ("kernels", "compiled"), None, "Kernels that were compiled"),
    Family("compile_seconds_total", ("kernels", "compile_seconds"), None, "Time spent compiling"),
    Family("unfused_tasks_total", ("kernels", "unfused"), "reason", "Tasks with an unfused step"),
)
INFO = ("name", "backend", "device", "route")


class Collector:
    """A process has one registry, so one collector speaks for all its workers."""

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

    for name, path, label, text in FAMILIES:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(PREFIX + name, text, labels=["worker", label] if label else ["worker"])
        for address, status in workers.items():
            figure: Any = functools.reduce(operator.getitem, path, status)
            if label:
                for key, value in figure.items():
                    family.add_metric([address, key], value)
            else:
                family.add_metric([address], figure)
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
