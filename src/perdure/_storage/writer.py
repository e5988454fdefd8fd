"""One run's writes to one thread: encoded when they happen, and flushed in batches."""

from __future__ import annotations

import threading
from collections.abc import Awaitable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from perdure._io.driver import now
from perdure._model.crossings import RecordedCall
from perdure._model.ports import IO, Holder, Storable
from perdure._model.records import (
    Checkpoint,
    Ending,
    Failure,
    QueuedAnswer,
    QueuedStart,
    Saved,
    TaskRecord,
    ThreadState,
)
from perdure._storage import bodies, contexts, live, recorded_calls
from perdure._storage.blobs import seal, within_one_record
from perdure._storage.bodies import Body
from perdure._storage.codec.copying import copied
from perdure._storage.codec.freeze import Freezer
from perdure._storage.codec.trees import Tree
from perdure._storage.dedup import SENT, expand, share_record, share_sends
from perdure._storage.open_steps import OpenStep, encode_state
from perdure._storage.reader import RowReader, link_check
from perdure._storage.recent import Kept
from perdure._storage.tables import (
    Batch,
    Claim,
    QueuedClaim,
    Reach,
    Release,
    Row,
    SignalRow,
    Submit,
    TaskRow,
    ThreadRow,
    Upkeep,
    stale,
)
from perdure._storage.tracker import Chain

if TYPE_CHECKING:
    from perdure._storage.log import RowLog

_SIGNALS_AHEAD = 16


class RowWriter(RowReader):
    def __init__(
        self, log: RowLog, thread_id: str, graph: Storable, holder: Holder, row: ThreadRow | None
    ) -> None:
        super().__init__(log, thread_id, graph)
        self.thread = ThreadState()
        self.background = self._tables.blocks
        self.run = self._tables.new_run()
        self.freezer = Freezer(graph.classes, log.serde)
        self._holder: Holder | None = holder
        self._classes = graph.classes
        self._found = row
        self._label = graph.label or (row.graph if row else "")
        self._context: bytes | None = None
        self._settings: bytes | None = None
        self._owes_progress = self.records_calls = False
        self._queued: QueuedClaim | None = None  # until its input is known to be stored
        self._keeps_token = self._leaves_end = False
        self.last_batch: Batch | None = None  # left to its worker; see `close`
        self.release: Release | None = None  # how it has left the thread
        if row is not None:
            status = "crashed" if row.status == "running" else row.status
            self.thread = ThreadState(
                status, row.owner, row.wake_at, row.crashes, row.cancelling, row.parent
            )
            self.thread.asked_at = row.asked_at if status == "paused" else None
            self._context, self._settings = row.context, row.settings
        self._claimed = self._closed = self._in_flight = False
        self._steps: dict[str, OpenStep] = {}  # by checkpoint id
        self._dirty: dict[str, OpenStep] = {}  # those with unsent records
        self._staged = Batch(thread_id, self.run)
        self._unsettled: Batch | None = None  # left staging, and is not known to be stored
        self._signals: list[SignalRow] = []
        self._taken: set[int] = set()  # signals whose removal is not stored yet
        self.no_signals_before = 0.0
        self._metadata: tuple[Mapping[str, Any] | None, Tree] = (None, None)
        self._staging = threading.RLock()
        self._flushing = threading.RLock()
        self._landed: threading.Lock | None = None  # locked while a submitted write is under way

    # Reading, to write on from what was read

    async def load(self, io: IO, ns: str, id: str | None = None) -> Saved | None:
        if self.thread.status == "new" and not self._claimed and not self._in_flight:
            return None  # a new thread; if it has begun meanwhile, the claim will fail
        return await super().load(io, ns, id)

    def _load(self, ns: str, id: str | None) -> Saved | None:
        stored = self.stored(ns, id)
        if stored is None:
            return None
        row, _, chain, records = stored
        self._steps[row.id] = OpenStep(row, chain, dict(records), bool(records), id is not None)
        return self.thaw(stored)

    def _recall(self, ns: str) -> Kept | None:
        return self._log.recent.take(self.thread_id, ns)

    def stored_context(self) -> Any:
        return contexts.load(self._context, self.thawer, self._log.serde)

    @property
    def withholds_context(self) -> bool:
        return self._context == contexts.WITHHELD

    def stored_settings(self) -> Mapping[str, Any]:
        return contexts.load(self._settings, self.thawer, self._log.serde) or {}

    def stored_failure(self) -> Failure | None:
        return self._log.failure(self._found and self._found.error)

    def stored_spending(self) -> Any:
        return contexts.load(self._found and self._found.spending, self.thawer, self._log.serde)

    def read_signals(self) -> None:
        """Ahead of the run, so that `wait_for` on an event loop seldom needs the database."""
        at = now()
        self._signals = self._tables.signals(self.thread_id, None, _SIGNALS_AHEAD)
        self.no_signals_before = at if len(self._signals) < _SIGNALS_AHEAD else 0.0

    def known_signal(self, name: str) -> tuple[int, Any] | None:
        return self._first(one for one in self._signals if one.name == name)

    async def signal(self, io: IO, name: str) -> tuple[int, Any] | None:
        taken = self._taken.copy()
        found = await self._do(io, self._tables.signals, self.thread_id, name, len(taken) + 1)
        return self._first(one for one in found if one.number not in taken)

    def _first(self, signals: Iterable[SignalRow]) -> tuple[int, Any] | None:
        for found in signals:
            return found.number, contexts.load(found.body, self.thawer, self._log.serde)
        return None

    async def awaits_children(self, io: IO, spawn_id: str) -> bool:
        return await self._do(io, lambda: self._log.queue.spawns.is_under_way(spawn_id))

    def encoded_records(self, at: Checkpoint) -> dict[str, object]:
        with self._staging:
            return dict(step.records) if (step := self._steps.get(at.id)) else {}

    async def queued_answers(self, io: IO) -> list[QueuedAnswer]:
        from perdure._storage.queue import answers

        return await self._do(io, answers.waiting, self._log, self.thread_id, self._classes)

    async def note_answered(self, io: IO, answer: QueuedAnswer) -> None:
        from perdure._storage.queue import answers

        await self._do(io, answers.note_given, self._log, answer)

    async def cancel_children(self, io: IO) -> None:
        await self._do(io, self._log.cancel_children, self.thread_id)

    async def cancelled(self, io: IO) -> bool:
        return await self._log.is_cancelling(io, self.run)

    # Staging

    def stage_queued(self, start: QueuedStart, leaves_end: bool) -> None:
        """The token then stands for the queued run too, and is alive until `drop_token`."""
        self._queued = QueuedClaim(start.run_id, start.attempt, start.revision, bool(start.stage))
        self._keeps_token, self._leaves_end = True, leaves_end

    @property
    def is_closed(self) -> bool:
        return self._closed

    def drop_token(self) -> None:
        """It goes once the thread is released as well, which a stuck node can delay."""
        self._keeps_token = False
        if self._closed:
            live.leave(self._tables, self.run)

    def stage_settings(self, settings: Mapping[str, Any]) -> None:
        self._settings = contexts.dump_settings(settings, self.freezer, self._log.serde)

    def stage_spending(self, spending: Any) -> None:
        if spending is not None:
            sealed = seal(self.freezer.freeze(spending), self._log.serde)
            with self._staging:
                self._staged.spending = sealed
        elif self._found and self._found.spending:
            self._staged.spending = b""

    def stage_taken(self, signal: int, at: Checkpoint, key: str, encoded: object) -> None:
        with self._staging:
            self.stage_record(at, key, encoded)
            self._staged.taken.append(signal)
            self._taken.add(signal)
            self._signals = [one for one in self._signals if one.number != signal]

    def stage_context(self, context: Any) -> None:
        self._context = contexts.dump(context, self.freezer, self._log.serde)

    def copy(self, value: Any, kept: Iterable[Any] = ()) -> Any:
        return copied(value, self.thawer, kept)

    def encode_record(self, at: Checkpoint, record: TaskRecord) -> object:
        step = self._steps.get(at.id)
        tree, chain = bodies.record_tree(record, self.freezer), step.chain if step else Chain({})
        return share_record(tree, chain.document, chain.found)

    def decode_record(self, at: Checkpoint, encoded: Any) -> TaskRecord:
        step = self._steps.get(at.id)
        tree = expand(encoded, step.chain.document) if step else encoded
        return bodies.record_from(tree, self.thawer)

    def stage_record(self, at: Checkpoint, key: str, encoded: Any) -> None:
        with self._staging:
            # A task that outlived a timeout may report after its step has closed.
            if (step := self._steps.get(at.id)) is not None:
                step.records[key] = encoded
                step.unsent.add(key)
                self._dirty[at.id] = step
                if self._owes_progress and "done" in encoded:
                    self._staged.progressed, self._owes_progress = True, False

    def was_recorded(self, at: Checkpoint) -> bool:
        return (step := self._steps.get(at.id)) is not None and SENT in step.chain.document

    def encode_call(self, at: Checkpoint, call: RecordedCall) -> object:
        step = self._steps.get(at.id)
        return recorded_calls.frozen(call, self.freezer, step.chain if step else None)

    def stage_call(self, at: Checkpoint, encoded: Any) -> None:
        if (step := self._steps.get(at.id)) is not None:
            tree = recorded_calls.tied(encoded, step.chain.document)
            with self._staging:
                self.stage_record(at, recorded_calls.next_key(step.records), tree)

    def stage_row(self, at: Checkpoint, key: str, record: Tree) -> None:
        """`stage_record` for a checkpoint that this writer has not read, or that comes later."""
        self._staged.tasks.append(TaskRow(at.ns, at.id, key, seal(record, self._log.serde)))

    def stage_removal(self, mends: list[Upkeep], removed: set[tuple[str, str]]) -> None:
        """Remove checkpoints, with the changes that free the others from them."""
        for mend in mends:
            self._staged.checkpoints += [row for _, row in mend.checkpoints]
            self._staged.tasks += [task for _, task in mend.tasks]
        self._staged.removed += sorted(removed)

    def stage_checkpoint(
        self, checkpoint: Checkpoint, closes: bool, extra: Body | None = None
    ) -> None:
        parent = self._steps.get(checkpoint.parent or "")
        body = bodies.position_tree(checkpoint, self.freezer)
        origin = None if parent else self._caller(checkpoint)
        chain = encode_state(checkpoint, parent, origin, body, self.freezer, self.records_calls)
        if "sends" in body:
            body["sends"] = share_sends(body["sends"], chain.document, chain.found)
        if checkpoint.metadata:
            if self._metadata[0] is not checkpoint.metadata:
                self._metadata = (checkpoint.metadata, self.freezer.freeze(checkpoint.metadata))
            body["metadata"] = self._metadata[1]
        if closes and parent is not None:
            body["results"] = parent.records
            if len(parent.records) > 1:
                within_one_record(parent.records.values())
        id, base, source = checkpoint.id, chain.base, checkpoint.source
        body["check"] = link_check(id, checkpoint.parent, base, source)
        sealed = seal(body | extra if extra else body, self._log.serde)
        row = Row(checkpoint.ns, id, checkpoint.parent, base, source, sealed)
        with self._staging:
            self._staged.checkpoints.append(row)
            self._steps[row.id] = OpenStep(row, chain, {})
            if parent is not None and parent.named:
                self._staged.needs.append((row.ns, parent.row.id))
            if closes and parent is not None:
                del self._steps[parent.row.id]
                self._dirty.pop(parent.row.id, None)
                if parent.has_rows:
                    self._staged.closed.append((row.ns, parent.row.id))

    def _caller(self, checkpoint: Checkpoint) -> OpenStep | None:
        """The calling graph's step, if this starts a subgraph that lives no longer than it."""
        if not checkpoint.lineage.parents or checkpoint.lineage.call:
            return None
        return self._steps.get(next(reversed(dict(checkpoint.lineage.parents).values())))

    def forget(self, checkpoint: Checkpoint) -> None:
        step = self._steps.pop(checkpoint.id, None)
        if step is not None and checkpoint.lineage.call:
            self._log.recent.keep(self.thread_id, step.row, step.chain)

    # Flushing

    @property
    def backlog(self) -> int:
        staged = self._staged
        return len(staged.checkpoints) + len(self._dirty) + (staged.spending is not None)

    async def flush(self, io: IO) -> None:
        if not self._tables.blocks:
            self.flush_now()
        elif not io.is_async or self.backlog or not self._claimed or self._in_flight:
            await ((io.is_async and self._submitted()) or io.blocking(self.flush_now))

    def flush_now(self, release: Release | None = None) -> None:
        with self._flushing:
            batch = self._outgoing(release)
            try:
                if batch.checkpoints or not batch.empty:
                    self._tables.write(batch)
            except BaseException as error:
                self._settle(batch, error)
                raise
            self._settle(batch, None)

    def _submitted(self, release: Release | None = None) -> Awaitable[None] | None:
        """Flush without a thread of this run's own, if the tables can and nothing is in flight."""
        submit: Submit | None = getattr(self._tables, "submit", None)
        if submit is None or not self._flushing.acquire(blocking=False):
            return None
        try:
            if self._in_flight or (self._claimed and not self.backlog and release is None):
                return None
            batch = self._outgoing(release)
            landed = threading.Lock()
            landed.acquire()

            def settle(error: BaseException | None) -> None:
                self._settle(batch, error)
                landed.release()

            landing = submit(batch, settle)
            self._landed = landed
            return landing
        finally:
            self._flushing.release()

    def _await_landing(self) -> None:
        """A submitted write settles off the event loop, so its thread may wait here too."""
        if self._landed is not None:
            with self._landed:
                pass

    def _outgoing(self, release: Release | None) -> Batch:
        if self._landed is not None:
            self._await_landing()
        if self._closed:
            raise stale(self.thread_id)
        if not self._claimed:
            assert self._holder is not None
            live.enter(self._tables, self.run, self._holder)
        self._in_flight = True
        try:
            batch = self._take_staged()
        except BaseException:
            self._in_flight = False
            raise
        batch.claim, batch.release = None if self._claimed else self._claim(), release
        if (queued := self._queued) is not None:
            applied = queued.applied or bool(batch.checkpoints or batch.tasks)
            batch.queued_run = queued._replace(applied=applied) if batch.claim or applied else None
        return batch

    def _settle(self, batch: Batch, error: BaseException | None) -> None:
        if error is None:
            self._claimed, self._unsettled = True, None
            if batch.taken:
                self._taken.difference_update(batch.taken)
            self.release = batch.release
            if batch.queued_run is not None and batch.queued_run.applied:
                self._queued = None
        else:
            self._put_back()
        if batch.release is not None:
            # After an interrupt, what is kept of the state may be half way through a step.
            self._leave(keep=error is None and batch.release.status in ("done", "paused"))
        self._in_flight = False

    def _claim(self) -> Claim:
        after, thread = self._found.run if self._found else None, self.thread
        self._owes_progress = thread.crashes > 0
        kept = (thread.owner, self._settings, thread.crashes, thread.status == "new")
        parked: Any = "cancel" if thread.begins_turn else "wake"
        if self._found is None or self._found.queued_for is None or thread.status == "new":
            parked = "none"
        return Claim(after, self._label, self._context, now(), *kept, thread.parent, parked)

    def _take_staged(self) -> Batch:
        with self._staging:
            if self._unsettled is not None:  # an interrupt came before it was written, or settled
                self._put_back()
            if self._dirty:
                self._stage_task_rows()
            batch = self._staged
            self._staged, self._unsettled = Batch(self.thread_id, self.run), batch
        return batch

    def _stage_task_rows(self) -> None:
        self._staged.tasks += [
            TaskRow(step.row.ns, step.row.id, key, seal(step.records[key], self._log.serde))
            for step in self._dirty.values()
            for key in step.unsent
        ]
        for step in self._dirty.values():
            step.has_rows, step.unsent = True, set()
        self._dirty.clear()

    def _put_back(self) -> None:
        """Keep finished work for one more try, when the run ends. To write it twice is safe."""
        with self._staging:
            if (batch := self._unsettled) is not None:
                staged = self._staged
                for name in ("checkpoints", "tasks", "needs", "closed", "removed", "taken"):
                    getattr(staged, name)[:0] = getattr(batch, name)
                staged.spending = batch.spending if staged.spending is None else staged.spending
                self._unsettled = None

    async def close(self, io: IO, ending: Ending | None) -> None:
        # With no record left to seal, nothing can fail before the write, which lets the thread go.
        ready = self._claimed and not (self._dirty or self._closed)
        usual = io.is_async and ready and ending is not None and ending.error is None
        if usual and self._leaves_end and self._left_to_worker(self._release(ending)):
            return
        landing = self._submitted(self._release(ending)) if usual else None
        await (landing or self._do(io, self.close_now, ending))

    def _left_to_worker(self, release: Release | None) -> bool:
        """It writes `last_batch` with the end of the queued run, or else calls `close` again."""
        is_done = release is not None and release.status == "done" and release.wake_at is None
        if not is_done or self._queued is not None or not self._flushing.acquire(blocking=False):
            return False
        try:
            if not (self._in_flight or self._unsettled or self._staged.goes_alone):
                self.last_batch = replace(self._staged, release=release)
                self.release, self._leaves_end = release, False
        finally:
            self._flushing.release()
        return self.last_batch is not None

    def note_last_batch_written(self) -> None:
        self._tables.released(self.run)
        self._leave(keep=True)

    def close_now(self, ending: Ending | None) -> None:
        self._await_landing()
        self._close(self._release(ending))

    def _release(self, ending: Ending | None) -> Release | None:
        if ending is None:
            return Release("stopped", None, now()) if self._claimed else None
        return Release(ending.status, self._log.sealed_failure(ending.error), now(), *ending[2:])

    def close_edit(self, completed: bool, touch: bool) -> None:
        """End an edit. The thread stays as `thread` says; unless `touch`, as old as it was."""
        row, status = self._found, self.thread.status
        if status == "new" and (row is None or self._staged.checkpoints):
            status = "done"
        if not completed:
            self._take_staged()
            self._unsettled = None
        wake_at = self.thread.wake_at
        if wake_at is not None and (
            self._tables.signals(self.thread_id, None, 1) or self._log.has_children(self.thread_id)
        ):
            wake_at = 0.0  # one may have come or ended since the thread was read
        release = Release(
            "running" if status == "crashed" else status,  # with nobody alive behind it
            row.error if row and status == "error" else None,
            row.updated_at if row and not touch else now(),
            wake_at,
            self.thread.asked_at if status == "paused" else None,
        )
        self._close(release if completed or self._claimed else None)

    def _close(self, release: Release | None) -> None:
        with self._flushing:
            try:
                if release is not None and not self._closed:
                    self.flush_now(release)
            finally:
                self._leave(keep=False)

    def _leave(self, keep: bool) -> None:
        if keep and (heads := [step for step in self._steps.values() if not step.row.ns]):
            head = max(heads, key=lambda step: step.row.id)
            self._log.recent.keep(self.thread_id, head.row, head.chain)
            self._steps.clear()
        self._closed, self._holder = True, None  # which would make a cycle for the collector
        if not self._keeps_token:
            live.leave(self._tables, self.run)

    def delete(self, reach: Reach = "all") -> None:
        self._log.delete_as_read(self.thread_id, self._found, reach)
        self._closed = True
