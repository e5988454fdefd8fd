"""Commits a group of batches on SQLite, so that async runs share their waits for the disk."""

from __future__ import annotations

from functools import partial

from perdure._model.errors import StaleRunError, ThreadBusyError
from perdure._storage.batches import Execute, check_key_of_new_thread, run_all, statements
from perdure._storage.commits import Committer, Split, Write
from perdure._storage.keys import Key
from perdure._storage.sql import Database, SqlTables


class SqliteCommitter(Committer):
    def __init__(self, tables: SqlTables, database: Database, key: Key) -> None:
        super().__init__(lanes=1)
        self._tables, self._db, self._key = tables, database, key

    def _send(self, group: list[Write]) -> None:
        for write in group:
            write.error = None  # it may be on its second try
        if len(group) == 1:
            self._tables.write(group[0].batch)
            return
        try:
            for write in group:
                check_key_of_new_thread(write.batch, self._key)
            self._db.atomically(partial(_write_each, group))
        except Exception:
            raise Split from None


def _write_each(group: list[Write], execute: Execute) -> None:
    for write in group:
        try:
            run_all(execute, statements(write.batch), write.batch.thread_id)
        except (ThreadBusyError, StaleRunError) as refusal:  # by a fence, so it has changed nothing
            write.error = refusal
