"""The log's tables on Postgres: the shared SQL, with shared commits and leases."""

from __future__ import annotations

from collections.abc import Awaitable

from perdure._io import forks
from perdure._storage.keys import Key
from perdure._storage.postgres import lease
from perdure._storage.postgres.commits import PostgresCommitter
from perdure._storage.postgres.database import PostgresDatabase
from perdure._storage.sql import SqlRows
from perdure._storage.tables import Batch, Settle


class PostgresTables(SqlRows):
    def __init__(self, database: PostgresDatabase, key: Key) -> None:
        super().__init__(database, key)
        self._database = database
        self._start()
        forks.register(self, in_child=PostgresTables._start)  # it is another process

    def _start(self) -> None:
        self._lease = own = lease.ProcessLease(self._database)
        self.new_run, self.hold, self.drop, self.alive = own.new_run, own.hold, own.drop, own.alive
        self.released = own.released
        self._committer = PostgresCommitter(self._database, own, self._key)

    def write(self, batch: Batch) -> None:
        self._committer.write(batch)

    def submit(self, batch: Batch, settle: Settle) -> Awaitable[None]:
        return self._committer.submit(batch, settle)

    def close(self) -> None:
        self._lease.close()
        self._database.close()
