"""A run over time: its steps, those of its subgraphs, and the calls that it has recorded."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from perdure._model.crossings import RecordedCall
from perdure._storage.dedup import SENT
from perdure._storage.reader import Stored
from perdure._threads import recordings
from perdure._threads.data import to_data
from perdure._threads.inspection import Data
from perdure.server.errors import Refused
from perdure.server.studio import costs
from perdure.server.studio.timeline import OPEN, Timeline

MAX_STEPS = 200  # in all, with those of subgraphs


class Step(NamedTuple):
    start: str  # its checkpoint
    name: str


def of_run(timeline: Timeline, wanted: str | None) -> Data:
    """The run that a step belongs to: from the input before it up to the next input."""
    name = timeline.resolve(wanted)
    steps = _run_around(timeline, name.removesuffix(OPEN))
    at = next((n for n, step in enumerate(steps) if step.name == name), 0)
    first = max(0, min(at - MAX_STEPS // 2, len(steps) - MAX_STEPS))
    drawing = _Drawing(timeline, steps[first : first + MAX_STEPS])
    spans = list(drawing.spans(timeline, steps[first : first + MAX_STEPS], 0))
    is_cut = drawing.is_cut or len(steps) > MAX_STEPS
    return {"spans": spans, "recorded": drawing.is_recorded, "cut": is_cut}


def call(timeline: Timeline, checkpoint: str, number: int) -> Data:
    reader = timeline.log.reader(timeline.thread_id, None)
    stored = reader.stored(timeline.ns, checkpoint)
    if number >= len(calls := reader.calls(stored) if stored else []):
        raise Refused(404, "There is no such call. Its step may have been pruned.")
    return recordings.shown(calls[number])


def _run_around(timeline: Timeline, id: str) -> list[Step]:
    line = timeline.ancestry(id)
    first_child = {link.parent: link for link in reversed(timeline.links.values())}
    here = len(line)
    while (link := first_child.get(line[-1].id)) and len(line) < here + MAX_STEPS:
        line.append(link)
    sources = [summary.source for summary in timeline.summaries(line).values()]
    inputs = [n for n, source in enumerate(sources) if source == "input"]
    start = max((n for n in inputs if n < here), default=0)
    end = min((n for n in inputs if n >= here), default=len(line))
    return _steps(timeline, [link.id for link in line[start:end]])


def _steps(timeline: Timeline, ids: list[str]) -> list[Step]:
    """Those that start at these checkpoints, and either closed into one of them or are open."""
    summaries = timeline.summaries([timeline.links[id] for id in ids])
    closed = {timeline.links[id].parent: id for id in ids if summaries[id].source == "loop"}
    names = ((id, id + OPEN if timeline.is_open(id) else closed.get(id)) for id in ids)
    return [Step(id, name) for id, name in names if name]


class _Drawing:
    def __init__(self, timeline: Timeline, steps: list[Step]) -> None:
        self.is_recorded = self.is_cut = False
        self._room = MAX_STEPS - len(steps)
        self._reader = timeline.log.reader(timeline.thread_id, None)
        # By the namespace and the checkpoint of the step that called them.
        self._called: dict[tuple[str, str], dict[str, list[str]]] = {}
        for ns in (ns for ns in timeline.namespaces if steps and ns not in ("", timeline.ns)):
            for id, summary in timeline.within(ns, steps[0].start).items():
                if summary.callers:
                    caller = max(summary.callers.items(), key=lambda one: len(one[0]))
                    self._called.setdefault(caller, {}).setdefault(ns, []).append(id)

    def spans(self, timeline: Timeline, steps: list[Step], depth: int) -> Iterator[Data]:
        stored = self._stored(timeline, steps)
        ids = sorted({id for step in steps for id in (step.start, step.name.removesuffix(OPEN))})
        summaries = timeline.summaries([timeline.links[id] for id in ids])
        for start, name in steps:
            row, place = timeline.row(name, summaries), {"ns": to_data(timeline.ns)}
            made = self._reader.calls(stored[start]) if start in stored else []
            inner = [
                {**_span(call), **place, "checkpoint": start, "number": n, "depth": depth + 1}
                for n, call in sorted(enumerate(made), key=lambda one: one[1].at)
                if call.kind not in ("run", "cache", "question")
            ]
            inner += self._of_subgraphs(timeline, start, depth + 1)
            began = summaries[start].moment
            closed = summaries[name.removesuffix(OPEN)].moment
            ended = max([closed, *(span["at"] + span["seconds"] for span in inner)])
            paused = row["waited"] or summaries[start].breakpoint or row["halt"] == "paused"
            times = {"at": began, "seconds": max(ended - began, 0), "paused": paused}
            own = {"kind": "step", "nodes": row["nodes"], "step": name, "usage": row["usage"]}
            yield {**own, **place, **times, "failed": row["halt"] == "error", "depth": depth}
            yield from inner

    def _of_subgraphs(self, timeline: Timeline, start: str, depth: int) -> Iterator[Data]:
        for ns, ids in self._called.get((timeline.ns, start), {}).items():
            inner = timeline.of(ns)
            steps = _steps(inner, ids) if self._room > 0 else []
            self.is_cut |= self._room <= 0 or len(steps) > self._room
            steps = steps[: self._room]
            self._room -= len(steps)
            yield from self.spans(inner, steps, depth)

    def _stored(self, timeline: Timeline, steps: list[Step]) -> dict[str, Stored]:
        """In one pass, since each state builds on the one before it."""
        if not steps:
            return {}
        ids = [id for id in timeline.links if steps[0].start <= id <= steps[-1].start]
        page = self._reader.stored_page(timeline.ns, ids[-1] + "~", len(ids))
        self.is_recorded |= any(SENT in one.chain.document for one in page)
        return {one.row.id: one for one in page}


def _span(call: RecordedCall) -> Data:
    return {
        "kind": call.kind,
        "name": to_data(call.name),
        "at": call.at,
        "seconds": call.seconds,
        "usage": costs.usage([call.usage] if call.usage else ()),
        "failed": call.error is not None,
        "paused": bool(call.asked),
    }
