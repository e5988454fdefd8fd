"""Commits a group of batches on Postgres: in one round trip, and exactly once."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from perdure._model.errors import StorageError
from perdure._storage.batches import check_key_of_new_thread, run_all, statements
from perdure._storage.commits import Committer, Split, Write
from perdure._storage.keys import Key
from perdure._storage.postgres import bulk
from perdure._storage.postgres.connection import SILENT, Connection, Fault, rows
from perdure._storage.postgres.database import BY_INDEX, REPEATED, PostgresDatabase
from perdure._storage.postgres.lease import EVICT, ProcessLease
from perdure._storage.postgres.pool import LOCKED
from perdure._storage.tables import Batch, busy, stale

_LANES = 2  # commits under way at once
_ONE_PIECE = 2048  # bytes that, with the longest names and SQL, stay within libpq's 8 KB buffer

_OPEN = BY_INDEX + b", pg_advisory_xact_lock_shared($1), set_config('lock_timeout', '500', true)"


class PostgresCommitter(Committer):
    def __init__(self, database: PostgresDatabase, lease: ProcessLease, key: Key) -> None:
        super().__init__(_LANES)
        self._db, self._lease, self._key = database, lease, key

    def _send(self, group: list[Write]) -> None:
        try:
            self._transact(group)
        except Fault as fault:
            if len(group) > 1 and not fault.code.startswith(("08", "57", SILENT)):
                raise Split from None
            for write in group:
                write.error = self._db.pool.explain(fault)

    def _transact(self, group: list[Write]) -> None:
        db = self._db
        db.open()
        group = [write for write in group if self._admits(write)]
        if not group:
            return
        group.sort(key=lambda write: write.batch.thread_id)  # rows are locked in one order
        batch = group[0].batch
        if batch.needs or batch.removed:
            db.atomically(lambda execute: run_all(execute, statements(batch), batch.thread_id))
            accepted = {batch.run}
        elif len(group) == 1 and _is_ordinary(batch):
            commands = [(db.spell(sql), arguments) for sql, arguments, _ in statements(batch)]
            put = db.pool.retrying(lambda connection: connection.run(commands))[0]
            accepted = {batch.run} if put.command_tuples else set()
        else:
            with db.receipt() as receipt:
                accepted = self._once([write.batch for write in group], receipt)
        for write in group:
            self._conclude(write, write.batch.run in accepted)

    def _admits(self, write: Write) -> bool:
        write.error = None  # it may be on its second try
        if write.batch.claim is None:
            return True
        try:
            check_key_of_new_thread(write.batch, self._key)
        except StorageError as error:
            write.error = error
            return False
        self._lease.claiming(write.batch.run)
        return True

    def _conclude(self, write: Write, accepted: bool) -> None:
        batch = write.batch
        if not accepted:
            write.error = (busy if batch.claim else stale)(batch.thread_id)
        if write.error or (batch.release is not None and batch.release.status != "running"):
            self._lease.released(batch.run)

    def _once(self, batches: list[Batch], receipt: tuple[int, int]) -> set[int]:
        """Commit them exactly once. Returns the runs whose batches were accepted."""
        db, tries, together = self._db, 0, bulk.combined(batches, receipt)
        commands = [(db.spell(sql), arguments) for sql, arguments in together.statements]

        def attempt(connection: Connection) -> Any:
            nonlocal tries
            tries += 1
            try:
                return connection.run([(_OPEN, (self._lease.id,)), *commands])[
                    1 + together.receipt_at
                ]
            except Fault as fault:
                if fault.code == REPEATED and tries > 1:
                    return connection.run([(db.spell(bulk.RECALL), receipt[:1])])[0]
                if fault.code == LOCKED:  # perhaps by a process that froze as it wrote
                    with suppress(Fault):
                        connection.run([(db.spell(EVICT), ())])
                    if len(batches) > 1 and tries == 1:  # later, an earlier try might yet commit
                        raise Fault("split", fault) from None
                raise

        ((runs,),) = rows(db.pool.retrying(attempt))
        return set(map(int, runs.split()))


def _is_ordinary(batch: Batch) -> bool:
    """Whether it is safe to repeat at any later time, and reaches the server in one piece."""
    changes = batch.claim or batch.release or batch.tasks or batch.taken or batch.progressed
    if changes or batch.queued_run or batch.spending is not None or len(batch.checkpoints) != 1:
        return False
    return not batch.closed or (len(batch.closed) == 1 and batch.size < _ONE_PIECE)
