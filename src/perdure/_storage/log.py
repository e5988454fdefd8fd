"""The log over a set of tables: opens threads for reading and writing, and lists them."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from perdure._drive.sync import SYNC, drive
from perdure._model.errors import StorageError
from perdure._model.ports import IO, Holder, Storable
from perdure._model.records import NOTHING, Failure, Status, ThreadInfo
from perdure._storage import contexts, live
from perdure._storage.blobs import Damaged, unseal
from perdure._storage.codec.freeze import Serializer
from perdure._storage.codec.thaw import Thawer
from perdure._storage.reader import RowReader
from perdure._storage.recent import Recent
from perdure._storage.tables import Batch, Claim, Tables, ThreadRow, busy
from perdure._storage.writer import RowWriter

_PAGE = 500


class _NoGraph:
    """Stands in for the graph and the run, in an edit."""

    label = ""
    classes = NOTHING

    async def surrender(self, io: IO) -> bool:
        return False


class RowLog:
    def __init__(self, tables: Tables, serde: Serializer | None = None) -> None:
        self.tables = tables
        self.serde = serde
        self.recent = Recent()
        self._editing = threading.RLock()  # edits wait for each other, and not for runs

    def reader(self, thread_id: str, graph: Storable | None) -> RowReader:
        return RowReader(self, thread_id, graph)

    async def writer(self, io: IO, thread_id: str, graph: Storable, holder: Holder) -> RowWriter:
        row, owner = await self._free_thread(io, thread_id)
        if owner is not None and await owner.surrender(io):
            row, owner = await self._free_thread(io, thread_id)
        if owner is not None:
            raise busy(thread_id)
        return RowWriter(self, thread_id, graph, holder, row)

    @contextmanager
    def editing(self, thread_id: str) -> Iterator[RowWriter]:
        """Hold a thread for an edit that is no run. It ends with the status in `found`."""
        with self._editing:
            writer = drive(self.writer(SYNC, thread_id, _NoGraph(), _NoGraph()))
            status: Status | None = None
            try:
                yield writer
                status = writer.found or "done"
            finally:
                writer.close_now(status, keep=True)

    def delete(self, thread_id: str) -> None:
        with self.editing(thread_id) as writer:
            writer.delete()
        self.recent.forget(thread_id)

    async def _free_thread(self, io: IO, thread_id: str) -> tuple[ThreadRow | None, Holder | None]:
        if self.tables.blocks:
            return await io.blocking(self._inspect, thread_id)
        return self._inspect(thread_id)

    def _inspect(self, thread_id: str) -> tuple[ThreadRow | None, Holder | None]:
        """The thread's row, and the run of this process that holds it, if one does."""
        row = self.tables.thread(thread_id)
        if row is None or row.status != "running":
            return row, None
        if (owner := live.holders.get(row.run)) is not None:
            return row, owner
        if self.tables.alive(row.run):
            raise busy(thread_id)
        if self.tables.thread(thread_id) != row:  # it ended as we looked, and did not crash
            return self._inspect(thread_id)
        # Fence the old run off before reading, in case it only seems dead and writes again.
        token = live.new_token()
        claim = Claim(row.run, row.graph, row.context, row.updated_at)
        self.tables.write(Batch(thread_id, token, claim))
        return row._replace(run=token), None

    def thread(self, thread_id: str) -> ThreadInfo | None:
        row = self.tables.thread(thread_id)
        return None if row is None else self._info(row)

    def threads(self) -> Iterator[ThreadInfo]:
        """The most recently updated first."""
        rows = self.tables.threads(None, _PAGE)
        while rows:
            yield from map(self._info, rows)
            rows = self.tables.threads(rows[-1], _PAGE) if len(rows) == _PAGE else []

    def _info(self, row: ThreadRow) -> ThreadInfo:
        status: Status = row.status
        if status == "running" and not live.is_alive(self.tables, row.run):
            now = self.tables.thread(row.thread_id)
            if now is not None and now != row:
                return self._info(now)
            status = "crashed"
        error = None
        if row.error is not None:
            error = Failure("(its stored error cannot be read)", "")
            with suppress(Damaged, StorageError):
                error = Failure(*Thawer(None).thaw(unseal(row.error, self.serde)))
        withheld = row.context == contexts.WITHHELD
        return ThreadInfo(row.thread_id, status, row.graph, *row[4:6], error, withheld)
