"""Runs, failures, latency and cost over time, by graph.

The database counts threads and failures. The rest is sealed in checkpoints, so it is read from the
threads themselves or, where a graph has many, from a sample that stands for the others.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from time import monotonic
from typing import Literal, NamedTuple

from perdure._io.driver import now
from perdure._model.errors import DamagedRecordError
from perdure._storage.log import RowLog
from perdure._storage.tables import LAST, TaskRow
from perdure._threads.data import to_data
from perdure._threads.inspection import Data
from perdure.server.studio.step_summaries import StepSummary, open_summary, summary_of

Period = Literal["hour", "day", "week", "month"]
# The seconds that one bar stands for, and how many bars there are.
BARS: dict[Period, tuple[int, int]] = {
    "hour": (120, 30),
    "day": (3600, 24),
    "week": (6 * 3600, 28),
    "month": (86_400, 30),
}
SAMPLE = 2000  # threads of one graph

_READING = 0.25  # seconds of one request. The page asks again until all are read
_KEPT = 100_000  # threads
_HASHES = 2**32
_HASH = f"(key % 1000000007) * 2654435761 % {_HASHES}"  # scatters the threads, alike each time
_GRAPH = "coalesce(nullif(graph, ''), served_as, '')"
_ACTIVE = (
    "FROM perdure_threads WHERE updated_at >= ? AND (status <> 'new' OR start_error IS NOT NULL)"
)


class Run(NamedTuple):
    """From an input or a fork to the next, across its pauses."""

    began: float
    seconds: float | None = 0.0  # without the steps that paused. None unless it came to its end
    cost: float = 0.0
    unpriced: int = 0  # model calls


class Thread(NamedTuple):
    id: str
    updated_at: float


Stratum = tuple[str, int]  # a graph, and the bar in which its threads were last active


@dataclass
class Bar:
    runs: float = 0.0
    failures: int = 0
    cost: float = 0.0
    unpriced: int = 0
    durations: list[tuple[float, float]] = field(default_factory=list)  # each with its weight

    def add(self, run: Run, weight: float) -> None:
        self.runs += weight
        self.cost += run.cost * weight
        self.unpriced += run.unpriced
        if run.seconds is not None:
            self.durations.append((run.seconds, weight))


class Overview:
    def __init__(self, log: RowLog) -> None:
        self._log = log
        self._runs: dict[Thread, list[Run]] = {}

    def of(self, period: Period, zone: float, owner: str | None) -> Data:
        """`zone` is in seconds ahead of UTC."""
        width, count = BARS[period]
        start = ((now() + zone) // width + 1 - count) * width - zone
        edges = [start + n * width for n in range(count)]
        where = (f"{_ACTIVE} AND owner = ?", start, owner) if owner else (_ACTIVE, start)

        def bar_of(moment: float) -> int:
            return min(int((moment - start) // width), count - 1)

        bars = defaultdict[str, list[Bar]](lambda: [Bar() for _ in edges])
        sizes, sample = Counter[Stratum](), dict[Thread, Stratum]()
        for graph, size, failures, newest in self._strata(where, start, width):
            stratum = (graph, bar_of(newest))
            sizes[stratum] += size
            bars[graph][stratum[1]].failures += failures
        for graph, thread in self._sample(where, sizes):
            sample[thread] = (graph, bar_of(thread.updated_at))

        read = self._read(sample)
        seen = Counter(sample[thread] for thread in read)
        for (graph, bar), size in sizes.items():
            if not seen[graph, bar]:  # each thread has had a run at least
                bars[graph][bar].runs += size
        for thread, runs in read.items():
            weight = max(sizes[stratum := sample[thread]] / seen[stratum], 1)
            for run in (run for run in runs if run.began >= start):
                bars[stratum[0]][bar_of(run.began)].add(run, weight)
        graphs = sorted(bars, key=lambda graph: (-sum(bar.runs for bar in bars[graph]), graph))
        return {
            "edges": edges,
            "width": width,
            "threads": sizes.total(),
            "read": len(read),
            "reading": len(read) < len(sample),
            "all": _series([_joined(bar[n] for bar in bars.values()) for n in range(count)]),
            "graphs": [{"name": to_data(graph), **_series(bars[graph])} for graph in graphs],
        }

    def _strata(
        self, where: tuple[object, ...], start: float, width: int
    ) -> list[tuple[str, int, int, float]]:
        """Each one's graph, its threads, those that stand failed, and a moment in it."""
        clause, *arguments = where
        # SQLite's cast cuts a fraction off, and Postgres rounds it.
        cut = "(updated_at - ?) / ?" + " - 0.5" * (self._log.rows.database.file is None)
        sql = (
            f"SELECT {_GRAPH}, count(*), count(CASE WHEN status = 'error' OR start_error IS NOT "
            f"NULL THEN 1 END), max(updated_at) {clause} GROUP BY 1, CAST({cut} AS INTEGER)"
        )
        return self._log.rows.query(sql, *arguments, start, float(width))

    def _sample(
        self, where: tuple[object, ...], sizes: Counter[Stratum]
    ) -> list[tuple[str, Thread]]:
        """In an order of which any start is a fair sample too."""
        totals = Counter[str]()
        for (graph, _), size in sizes.items():
            totals[graph] += size
        large = [(graph, size) for graph, size in totals.items() if size > SAMPLE]
        shares = [value for graph, size in large for value in (graph, _HASHES * SAMPLE // size)]
        below = f"CASE {_GRAPH} {'WHEN ? THEN ? ' * len(large)}ELSE {_HASHES} END"
        clause, *arguments = where
        sql = (
            f"SELECT {_GRAPH}, thread_id, updated_at {clause} "
            f"AND {_HASH} < {below if large else _HASHES} ORDER BY {_HASH}"
        )
        rows = self._log.rows.query(sql, *arguments, *shares)
        return [(graph, Thread(id, updated_at)) for graph, id, updated_at in rows]

    def _read(self, threads: Iterable[Thread]) -> dict[Thread, list[Run]]:
        """Those that have been read before, and as many more as there is time for."""
        if len(self._runs) > _KEPT:
            self._runs = {}
        known, found, until = self._runs, {}, monotonic() + _READING
        for thread in threads:
            if thread not in known and monotonic() < until:
                known[thread] = _runs_of(self._log, thread.id)
            if thread in known:
                found[thread] = known[thread]
        return found


def _runs_of(log: RowLog, thread_id: str) -> list[Run]:
    reader, steps, runs = log.reader(thread_id, None), dict[str, StepSummary](), list[Run]()
    unclosed = defaultdict[str, list[TaskRow]](list)
    for task in log.tables.tasks(thread_id, "", "", LAST):
        unclosed[task.checkpoint].append(task)
    rows = log.tables.span(thread_id, "", "", LAST)
    closed, seconds = {row.parent for row in rows if row.source == "loop"}, 0.0
    for row in rows:
        with suppress(DamagedRecordError):
            step = steps[row.id] = summary_of(reader, row)
            before, calls = steps.get(row.parent or ""), [*step.calls]
            if step.source in ("input", "fork") or not runs:
                runs.append(Run(step.moment))
                seconds = 0.0
            elif before and before.source != "update" and step.source == "loop":
                paused = step.waited or before.breakpoint
                seconds += 0.0 if paused else step.moment - before.moment
            if row.id in unclosed and row.id not in closed:
                calls += open_summary(log, step, unclosed[row.id]).calls
            runs[-1] = runs[-1]._replace(
                seconds=None if step.next else seconds,
                cost=runs[-1].cost + sum(call.cost or 0.0 for call in calls),
                unpriced=runs[-1].unpriced + sum(call.cost is None for call in calls),
            )
    if not runs and (info := log.thread(thread_id)):  # it failed before its first step
        return [Run(info.updated_at, None)]
    return runs


def _joined(bars: Iterable[Bar]) -> Bar:
    total = Bar()
    for bar in bars:
        total.runs += bar.runs
        total.failures += bar.failures
        total.cost += bar.cost
        total.unpriced += bar.unpriced
        total.durations += bar.durations
    return total


def _series(bars: Sequence[Bar]) -> Data:
    return {"total": _figures(_joined(bars)), "bars": [_figures(bar) for bar in bars]}


def _figures(bar: Bar) -> Data:
    ordered = sorted(bar.durations)
    reached = list(accumulate(weight for _, weight in ordered))

    def percentile(share: float) -> float | None:
        return ordered[bisect_left(reached, share * reached[-1])][0] if ordered else None

    return {
        "runs": round(bar.runs),
        "failures": bar.failures,
        "median": percentile(0.5),
        "p95": percentile(0.95),
        "cost": bar.cost,
        "unpriced": bar.unpriced > 0,
    }
