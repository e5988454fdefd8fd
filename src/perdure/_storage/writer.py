"""One run's writes to one thread: encoded when they happen, and flushed in batches."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from perdure._model.ports import IO, Holder, Storable
from perdure._model.records import Checkpoint, Failure, Saved, Status, TaskRecord
from perdure._storage import bodies, contexts, live
from perdure._storage.blobs import seal
from perdure._storage.bodies import Body
from perdure._storage.codec.freeze import Freezer
from perdure._storage.codec.trees import Tree, pack
from perdure._storage.delta import DICT, SET
from perdure._storage.reader import ROW_COST, RowReader, link_check
from perdure._storage.sharing import INPUT, share
from perdure._storage.tables import Batch, Claim, Release, Row, TaskRow, ThreadRow, stale
from perdure._storage.tracker import Chain, KeyUnstorable, track

if TYPE_CHECKING:
    from perdure._storage.log import RowLog

_SNAPSHOT_SLACK = 16_384  # so that a small state is not snapshotted every few steps


class _OpenStep:
    """A checkpoint that the run may write on from."""

    __slots__ = ("chain", "has_rows", "records", "row", "unsent")

    def __init__(self, row: Row, chain: Chain, records: Body) -> None:
        self.row = row
        self.chain = chain
        self.records = records
        self.has_rows = bool(records)  # whether the tasks table may hold any of them
        self.unsent: set[str] = set()


class RowWriter(RowReader):
    def __init__(
        self, log: RowLog, thread_id: str, graph: Storable, holder: Holder, row: ThreadRow | None
    ) -> None:
        super().__init__(log, thread_id, graph)
        self.found: Status | None = row and ("crashed" if row.status == "running" else row.status)
        self.background = self._tables.blocks
        self.run = live.new_token()
        self.freezer = Freezer(graph.classes, log.serde)
        self._holder = holder
        self._label = graph.label or (row.graph if row else "")
        self._after = row.run if row else None
        self._context = row.context if row else None
        self._error = row.error if row else None
        self._claimed = self._closed = self._in_flight = False
        self._steps: dict[str, _OpenStep] = {}  # by checkpoint id
        self._dirty: dict[str, _OpenStep] = {}  # those with unsent records
        self._staged = Batch(thread_id, self.run)
        self._metadata: tuple[Mapping[str, Any] | None, Tree] = (None, None)
        self._staging = threading.RLock()
        self._flushing = threading.RLock()

    # Reading, to write on from what was read

    def _load(self, ns: str, id: str | None) -> Saved | None:
        stored = self.stored(ns, id)
        if stored is None:
            return None
        self._steps[stored.row.id] = _OpenStep(stored.row, stored.chain, dict(stored.records))
        return self.thaw(stored)

    def _recall(self, row: Row) -> Chain | None:
        return self._log.recent.take(self.thread_id, row)

    def stored_context(self) -> Any:
        return contexts.load(self._context, self.thawer, self._log.serde)

    # Staging

    def stage_context(self, context: Any) -> None:
        self._context = contexts.dump(context, self.freezer, self._log.serde)

    def encode_record(self, at: Checkpoint, record: TaskRecord) -> object:
        step = self._steps.get(at.id)
        return share(
            bodies.record_tree(record, self.freezer), step.chain.document if step else None
        )

    def stage_record(self, at: Checkpoint, key: str, encoded: object) -> None:
        with self._staging:
            # A task that outlived a timeout may report after its step has closed.
            if (step := self._steps.get(at.id)) is not None:
                step.records[key] = encoded
                step.unsent.add(key)
                self._dirty[at.id] = step

    def stage_row(self, at: Checkpoint, key: str, record: Tree) -> None:
        """`stage_record` for a checkpoint that this writer has not read, or that comes later."""
        self._staged.tasks.append(TaskRow(at.ns, at.id, key, seal(record, self._log.serde)))

    def stage_checkpoint(
        self, checkpoint: Checkpoint, closes: bool, extra: Body | None = None
    ) -> None:
        parent = self._steps.get(checkpoint.parent or "")
        body = bodies.position_tree(checkpoint, self.freezer)
        chain = self._encode_state(checkpoint, parent, body)
        if "sends" in body:
            body["sends"] = share(body["sends"], chain.document)
        if checkpoint.metadata:
            if self._metadata[0] is not checkpoint.metadata:
                self._metadata = (checkpoint.metadata, self.freezer.freeze(checkpoint.metadata))
            body["metadata"] = self._metadata[1]
        if closes and parent is not None:
            body["results"] = parent.records
        row = Row(
            checkpoint.ns, checkpoint.id, checkpoint.parent, chain.base, checkpoint.source, b""
        )
        body["check"] = link_check(row)
        row = Row(*row[:5], seal(body | extra if extra else body, self._log.serde))
        with self._staging:
            self._staged.checkpoints.append(row)
            self._steps[row.id] = _OpenStep(row, chain, {})
            if closes and parent is not None:
                del self._steps[parent.row.id]
                self._dirty.pop(parent.row.id, None)
                if parent.has_rows:
                    self._staged.closed.append((row.ns, parent.row.id))

    def _encode_state(self, checkpoint: Checkpoint, parent: _OpenStep | None, body: Body) -> Chain:
        """Put the state into `body`: as a delta, or whole if its chain has grown too costly."""
        old = parent.chain if parent else Chain({})
        try:
            document, changes, seen = track(old, bodies.document_values(checkpoint), self.freezer)
        except KeyUnstorable as found:
            raise found.error.explained(self._blame(checkpoint, found)) from None
        delta = [DICT, changes, [key for key in old.document if key not in document], None]
        referred, origin = old.document, None if parent else self._caller(checkpoint)
        if origin is not None:
            referred = origin.chain.document
        body["state"] = share(delta, referred)
        if body["state"] is not delta and body["state"] != delta:
            body["refers"] = True
            if origin is not None:
                body["origin"] = [origin.row.ns, origin.row.id]
        cost = old.cost + len(pack(body["state"])) + ROW_COST
        if parent is None:
            return Chain(document, checkpoint.id, cost, 0, seen)
        if cost <= old.limit:
            return Chain(document, old.base, cost, old.limit, seen)
        size = len(pack(document))
        limit = 2 * size + _SNAPSHOT_SLACK
        if cost <= limit:
            return Chain(document, old.base, cost, max(limit, cost + cost // 4), seen)
        body["state"] = [SET, document]
        body.pop("refers", None)
        return Chain(document, checkpoint.id, size + ROW_COST, limit, seen)

    def _caller(self, checkpoint: Checkpoint) -> _OpenStep | None:
        """The calling graph's step, if this starts a subgraph that lives no longer than it."""
        if not checkpoint.lineage.parents or checkpoint.lineage.call:
            return None
        return self._steps.get(next(reversed(dict(checkpoint.lineage.parents).values())))

    def _blame(self, checkpoint: Checkpoint, found: KeyUnstorable) -> str:
        if found.key == INPUT:
            given = checkpoint.frontier.input
            key = found.error.path.pop() if isinstance(given, dict) and found.error.path else ""
            return f"key {key[1:-1]} of the input" if key else "the input"
        after = ", ".join(map(repr, checkpoint.writers))
        return f"key {found.key!r}" + (f" as it is after node {after}" if after else "")

    def forget(self, checkpoint: Checkpoint) -> None:
        step = self._steps.pop(checkpoint.id, None)
        if step is not None and checkpoint.lineage.call:
            self._log.recent.keep(self.thread_id, step.row, step.chain)

    # Flushing

    @property
    def backlog(self) -> int:
        return len(self._staged.checkpoints) + len(self._dirty)

    async def flush(self, io: IO) -> None:
        if not self._tables.blocks:
            self.flush_now()
        elif not io.is_async or self.backlog or not self._claimed or self._in_flight:
            await io.blocking(self.flush_now)

    def flush_now(self, release: Release | None = None) -> None:
        with self._flushing:
            if self._closed:
                raise stale(self.thread_id)
            self._in_flight = True
            batch = self._take_staged()
            try:
                if not self._claimed:
                    live.enter(self._tables, self.run, self._holder)
                    batch.claim = Claim(self._after, self._label, self._context, time.time())
                batch.release = release
                if batch.checkpoints or batch.tasks or batch.claim or release:
                    self._tables.write(batch)
                self._claimed = True
            except BaseException:
                self._put_back(batch)
                raise
            finally:
                self._in_flight = False

    def _take_staged(self) -> Batch:
        with self._staging:
            batch = self._staged
            if self._dirty:
                batch.tasks = [*batch.tasks, *self._task_rows()]
            self._staged = Batch(self.thread_id, self.run)
        return batch

    def _task_rows(self) -> list[TaskRow]:
        rows = []
        for step in self._dirty.values():
            for key in step.unsent:
                body = seal(step.records[key], self._log.serde)
                rows.append(TaskRow(step.row.ns, step.row.id, key, body))
        for step in self._dirty.values():
            step.has_rows, step.unsent = True, set()
        self._dirty.clear()
        return rows

    def _put_back(self, batch: Batch) -> None:
        """Keep finished work for one more try, when the run ends."""
        with self._staging:
            self._staged.checkpoints = [*batch.checkpoints, *self._staged.checkpoints]
            self._staged.tasks = [*batch.tasks, *self._staged.tasks]
            self._staged.closed = [*batch.closed, *self._staged.closed]

    async def close(self, io: IO, status: Status | None, error: Failure | None) -> None:
        await self._do(io, self.close_now, status, error)

    def close_now(
        self, status: Status | None, error: Failure | None = None, keep: bool = False
    ) -> None:
        """With `keep`, the thread's error stays, and so does its status if none is given."""
        with self._flushing:
            try:
                if not self._closed and (status is not None or self._claimed):
                    self.flush_now(self._release(status, error, keep))
                    self._remember_head()
            finally:
                self._closed = True
                live.leave(self._tables, self.run)

    def _release(self, status: Status | None, error: Failure | None, keep: bool) -> Release:
        if keep:
            status = status or self.found
            status = "running" if status == "crashed" else status  # with nobody alive behind it
            return Release(
                status or "done", self._error if status == "error" else None, time.time()
            )
        failure = seal(self.freezer.freeze(list(error)), self._log.serde) if error else None
        return Release(status or "stopped", failure, time.time())

    def delete(self) -> None:
        self.flush_now()
        self._tables.delete(self.thread_id, self.run)
        self._closed = True

    def _remember_head(self) -> None:
        heads = [step for step in self._steps.values() if not step.row.ns]
        if heads:
            head = max(heads, key=lambda step: step.row.id)
            self._log.recent.keep(self.thread_id, head.row, head.chain)
        self._steps.clear()
