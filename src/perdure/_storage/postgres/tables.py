"""The log's tables on Postgres: the shared SQL, with shared commits and leases."""

from __future__ import annotations

from collections.abc import Awaitable

from perdure._drive import forks
from perdure._storage.keys import Key
from perdure._storage.postgres import presence
from perdure._storage.postgres.commits import Committer
from perdure._storage.postgres.database import PostgresDatabase
from perdure._storage.sql import SqlRows
from perdure._storage.tables import Batch, Settle


class PostgresTables(SqlRows):
    def __init__(self, database: PostgresDatabase, key: Key) -> None:
        super().__init__(database, key)
        database.ensure("perdure_processes", presence.SCHEMA)
        self._database = database
        self._start()
        forks.register(self, in_child=PostgresTables._start)  # it is another process

    def _start(self) -> None:
        self._presence = presence.Presence(self._database)
        self._committer = Committer(self._database, self._presence, self._key)

    def write(self, batch: Batch) -> None:
        self._committer.write(batch)

    def submit(self, batch: Batch, settle: Settle) -> Awaitable[None]:
        return self._committer.submit(batch, settle)

    def new_run(self) -> int:
        return self._presence.new_run()

    def hold(self, run: int) -> None:
        self._presence.hold(run)

    def announce(self, run: int) -> None:
        self._database.open()
        with self._database.explaining():
            self._presence.claiming(run)

    def drop(self, run: int) -> None:
        self._presence.drop(run)

    def alive(self, run: int) -> bool:
        return self._presence.alive(run)

    def close(self) -> None:
        self._presence.close()
        self._database.close()
