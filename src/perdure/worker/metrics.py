"""Prometheus's metrics: of the database when it is asked, and of this process's runs as they go."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from perdure._drive import observer
from perdure._model.records import ModelCall
from perdure._storage.log import RowLog
from perdure._threads.census import census

_SECONDS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 300, 1800)
_AGES = {
    "queued_run": "How long the oldest run that is due has waited for a worker.",
    "overdue_thread": "How long ago the thread that is longest overdue was to wake.",
    "open_question": "How long the oldest question has waited for a person.",
}


class _Measures:
    """An `Observer`."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def seconds(name: str, help: str, *labels: str) -> Histogram:
            return Histogram(
                f"perdure_{name}_seconds", help, labels, registry=registry, buckets=_SECONDS
            )

        def total(name: str, help: str, *labels: str) -> Counter:
            return Counter(f"perdure_{name}", help, labels, registry=registry)

        self._runs = seconds(
            "run_duration", "From a run's start to its end or pause.", "graph", "status"
        )
        self._nodes = seconds("node_duration", "With its retries and its waits.", "graph", "node")
        self._waits = seconds("limit_wait", "Of calls that waited in place.", "limit")
        self._pauses = total("limit_pauses", "Calls that paused their threads.", "limit")
        self._tokens = total("tokens", "Of model calls.", "graph", "model", "kind")
        self._cost = total(
            "cost_dollars", "Of the model calls that have a price.", "graph", "model"
        )

    def run_ended(self, graph: str, status: str, seconds: float) -> None:
        self._runs.labels(graph, status).observe(seconds)
        self._runs.labels(graph, "error")  # from 0, or `rate` would miss the first failures

    def node_ended(self, graph: str, node: str, seconds: float) -> None:
        self._nodes.labels(graph, node).observe(seconds)

    def model_called(self, graph: str, call: ModelCall, cost: float | None) -> None:
        self._tokens.labels(graph, call.model, "input").inc(max(call.read, 0))
        self._tokens.labels(graph, call.model, "output").inc(max(call.written, 0))
        if cost is not None:
            self._cost.labels(graph, call.model).inc(max(cost, 0))

    def limit_passed(self, name: str, seconds: float, pauses: bool) -> None:
        self._waits.labels(name).observe(seconds)
        self._pauses.labels(name).inc(pauses)


@cache
def _measures() -> _Measures:
    return _Measures()


class Metrics(Collector):
    """From when the first is made, the process measures all its runs. Collecting blocks."""

    def __init__(self, log: RowLog) -> None:
        self._log = log
        observer.installed = _measures()

    def collect(self) -> Iterator[Metric]:
        found = census(self._log)
        threads = GaugeMetricFamily("perdure_threads", "In the database.", labels=["status"])
        for status, count in found.threads.items():
            threads.add_metric([status], count)
        yield threads
        for (name, help), age in zip(_AGES.items(), found[1:], strict=True):
            yield GaugeMetricFamily(f"perdure_oldest_{name}_age_seconds", help, age)
        yield from _measures().registry.collect()
