"""What a worker has to do: the threads that are due, and the queued run that stands for each."""

from __future__ import annotations

import random
from collections.abc import Sequence
from time import monotonic
from uuid import uuid4

import msgspec

from perdure._api.graph import AnyGraph
from perdure._core.outcome import is_unfinished
from perdure._io.driver import now
from perdure._model.records import GraphIdentity, ThreadInfo
from perdure._storage.log import RowLog
from perdure._storage.queue import ending, turns
from perdure._storage.queue.adding import Draft
from perdure._storage.queue.runs import Patience, QueuedRun
from perdure._storage.queue.settling import RunEnding, RunOutcome, settle
from perdure._storage.rows import Json
from perdure._storage.tables import ThreadRow
from perdure._threads import run_requests
from perdure._threads.submitting import submit
from perdure.worker.graphs import KnownGraphs, Maker
from perdure.worker.ports import Host, Outcome

_LOOKED_AT = 100  # due threads of each graph, before a worker starts
_CONTENDED_FOR = 5.0  # seconds after another worker has taken a run from under this one

Found = tuple[QueuedRun, Json, ThreadRow]


class Finder:
    """Every method blocks, but for `offered` and `note_rival`."""

    def __init__(self, log: RowLog, graphs: Sequence[AnyGraph | Maker], host: Host | None) -> None:
        self._log, self._given, self._host = log, graphs, host
        self._offers: dict[str, turns.Offer] = {}  # of the last look, by thread id
        self._contended_until = 0.0
        self._note_graphs()

    def _note_graphs(self) -> None:
        self._spawned = dict(self._log.child_graphs)
        given = [*self._given, *(self._host.graphs if self._host else ())]
        self.graphs = KnownGraphs(given, self._spawned)
        self._served = set(self._host.served if self._host else ())
        self.labels = {*self.graphs.labels, *self._served}  # of the threads that it goes on with

    def due(self, limit: int) -> list[ThreadInfo]:
        """The threads that runs hold or have crashed in, and then the due ones."""
        log = self._log
        if (self._host is not None and self._host.refresh()) or self._spawned != log.child_graphs:
            self._note_graphs()
        due = [thread for label in self.labels for thread in self._due(label, limit)]
        random.shuffle(due)  # so that workers seldom reach for the same thread
        held = [*filter(self._may_be_ours, log.held(self.labels))]
        if not log.awaits_queue():
            return [*held, *due]
        turns.admit_delayed(log.queue)
        listed = {thread.thread_id for thread in held}
        begun = (run for run in log.queue.running() if run.thread_id not in listed)
        orphans = [run for run in begun if self._takes(run) and not ending.is_held(log, run)]
        return [*held, *map(awaiting, orphans), *_in_turn(due, self.queued(limit))]

    def queued(self, limit: int) -> list[ThreadInfo]:
        """Those of `due` that have a ready run, which cost little to find."""
        if not (self._served or "queue" in vars(self._log) or self._log.awaits_queue()):
            return []
        if self._spawned != self._log.child_graphs:
            self._note_graphs()
        offers = turns.ready(
            self._log.queue, self._served, self.graphs.labels, limit, self._has_rival
        )
        self._offers = {offer.run.thread_id: offer for offer in offers}
        return [awaiting(offer.run) for offer in offers]

    def note_rival(self) -> None:
        self._contended_until = monotonic() + _CONTENDED_FOR

    @property
    def _has_rival(self) -> bool:
        return monotonic() < self._contended_until

    def reserved(self, found: list[ThreadInfo], wanted: Sequence[ThreadInfo]) -> list[ThreadInfo]:
        """Beside other workers, it keeps only the ready runs that are `wanted` and it gets."""
        if not (self._has_rival and (offers := self._offers)):
            return found
        ready = [offers[one.thread_id] for one in wanted if one.thread_id in offers]
        got = {offer.run.thread_id for offer in turns.reserve(self._log.queue, ready)}
        return [one for one in found if one.thread_id in got or one.thread_id not in offers]

    def look_for_lookalikes(self) -> None:
        """Have `graphs` note the crashed and due threads that it cannot place."""
        for thread in self._log.threads("crashed"):
            if thread.graph in self.labels:
                self._may_be_ours(thread)
        for label in self.labels:
            self._due(label, _LOOKED_AT)

    def _due(self, label: str, limit: int) -> list[ThreadInfo]:
        """It looks past the threads of other graphs with the same label."""
        wanted = limit
        while True:
            found = self._log.due(label, now(), wanted)
            ours = [*filter(self._may_be_ours, found)]
            if len(ours) >= limit or len(found) < wanted:
                return ours[:limit]
            wanted *= 4

    def _may_be_ours(self, thread: ThreadInfo) -> bool:
        if thread.graph in self._served or self.graphs.of(thread) is not None:
            return True
        if thread.graph.startswith("#") and thread.status != "running":
            self.graphs.leave(thread)
        return False

    def _takes(self, run: QueuedRun) -> bool:
        return run.graph_id in (self._served if run.assistant_id else self.graphs.labels)

    def offered(self, thread_id: str) -> Found | None:
        """The first run of a new thread, if the last look has read all that it needs."""
        offer = self._offers.pop(thread_id, None)
        if offer is None or offer.thread is None or offer.request is None:
            return None
        if (classes := self._classes(offer.run, offer.thread)) is None:
            return None
        return offer.run, self._log.queue.unpacked(offer.request, classes), offer.thread

    def next_run(self, thread_id: str) -> Found | Outcome | None:
        """None if the thread has no run that is due."""
        log = self._log
        if (row := log.tables.thread(thread_id)) is None:
            return None
        info, runs = log.info(row), log.queue.unfinished(thread_id)
        parked = [run for run in runs if run.is_parked]
        is_due = info.status == "crashed" or (info.wake_at is not None and info.wake_at <= now())
        if (run := log.queue.head(thread_id) or next(iter(parked if is_due else ()), None)) is None:
            return None
        if info.status == "running" or ending.is_held(log, run):
            return "taken"
        if _must_wait(run, info, bool(parked)):
            settle(log, (), [RunEnding(run, RunOutcome("pending", token=row.run))])
            return self.next_run(thread_id) if is_due else "put off"
        if not self._takes(run) or (classes := self._classes(run, row)) is None:
            return "refused"
        request = log.queue.request(run.run_id, classes)
        return "taken" if request is None else (run, request, row)

    def _classes(self, run: QueuedRun, row: ThreadRow) -> dict[str, type] | None:
        """Those that its request may hold. None if its graph is none of the worker's."""
        known = None if run.assistant_id else self.graphs.of(self.thread_of(run, row))
        if known is None or isinstance(known, Maker):
            return {} if run.assistant_id or known else None
        return known._plan.classes  # type: ignore[return-value]

    def thread_of(self, run: QueuedRun, row: ThreadRow) -> ThreadInfo:
        """The thread as the run will mark it, which a new input may do with another graph."""
        info = self._log.info(row._replace(status="stopped") if row.status == "running" else row)
        if run.identity is not None:
            info = info._replace(identity=GraphIdentity(*msgspec.json.decode(run.identity)))
        return info._replace(graph=run.graph_id)

    def queue_waking(self, thread: ThreadInfo) -> bool:
        """A thread that a queued run left goes on in a run like it, with that one's credentials."""
        last = self._log.queue.last_kept(thread.thread_id, begun=True)
        if last is None or last.spawn_id or not self._takes(last):
            return False
        # A script that has used the thread since has left its own label and options.
        is_relabelled = thread.graph != last.graph_id or not last.assistant_id
        if is_relabelled and thread.updated_at > last.updated_at:
            return False
        if (request := self._log.queue.request(last.run_id)) is None:
            return False
        run = QueuedRun(str(uuid4()), *last[1:4], "reject", at := now(), at, 0.0, last.user_id)
        draft = Draft(run._replace(identity=last.identity), run_requests.waking(request))
        return bool(submit(self._log, [draft if last.assistant_id else draft._replace(classes={})]))


def _must_wait(run: QueuedRun, thread: ThreadInfo, behind_parked_run: bool) -> bool:
    if run.attempts or run.cancel or run.patience == Patience.NONE:
        return False
    is_paused = is_unfinished(thread.status, thread.wake_at, thread.asked_at)
    return behind_parked_run or (is_paused and run.patience == Patience.ANY_PAUSE)


def _in_turn(woken: list[ThreadInfo], queued: list[ThreadInfo]) -> list[ThreadInfo]:
    """So that neither many timers nor many runs keep the other kind waiting."""
    paired = [thread for pair in zip(woken, queued, strict=False) for thread in pair]
    return [*paired, *woken[len(queued) :], *queued[len(woken) :]]


def awaiting(run: QueuedRun) -> ThreadInfo:
    """As much of a queued run's thread as a scheduler needs."""
    times = (run.created_at, run.updated_at)
    return ThreadInfo(run.thread_id, "stopped", run.graph_id, *times, uses_queue=True)


def is_awaiting(thread: ThreadInfo) -> bool:
    """Whether all that it waits for is a worker for its queued run."""
    return thread.uses_queue and thread.status == "stopped" and thread.wake_at is None
