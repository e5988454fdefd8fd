"""The log's tables on SQLite."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import TYPE_CHECKING

from perdure._io import forks
from perdure._storage.keys import Key
from perdure._storage.sql import LocalDatabase, SqlTables
from perdure._storage.tables import Batch, Settle

if TYPE_CHECKING:
    from perdure._storage.commits import Committer


class SqliteTables(SqlTables):
    def __init__(self, database: LocalDatabase, key: Key) -> None:
        super().__init__(database, key)
        self._committer: Committer | None = None
        forks.register(self, in_child=SqliteTables._forget_writes)

    def _forget_writes(self) -> None:
        self._committer = None

    def submit(self, batch: Batch, settle: Settle) -> Awaitable[None]:
        if self._committer is None:
            from perdure._storage.sqlite.commits import SqliteCommitter  # asyncio is slow to import

            self._committer = SqliteCommitter(self, self._db, self._key)
        return self._committer.submit(batch, settle)
